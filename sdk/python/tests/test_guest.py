"""These need a daemon that can run guests, and KOSA8_TEST_NAME, KOSA8_TEST_IMAGE and KOSA8_TEST_PORT."""

import asyncio
import json
import os
import signal
import tempfile
import threading
import urllib.request
from pathlib import Path

from fake import TESTDATA, Case

import kosa8
from kosa8 import Candidate, Change, Sandbox, aio

NAME = os.environ.get("KOSA8_TEST_NAME", "python-sdk-test")
LONG_NAME = "é" * 100


def names(prefix):
    return [info.name for info in kosa8.list_sandboxes() if info.name.startswith(prefix)]


class Guest(Case):
    @classmethod
    def setUpClass(cls):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, LONG_NAME).write_text("copied\n", "utf-8")
            Path(folder, "link").symlink_to(LONG_NAME)
            os.mkfifo(Path(folder, "pipe"))
            shape = {"cpus": 2, "memory_bytes": 2 << 30, "disk_bytes": 16 << 30, "ttl_seconds": 3600}
            network = {"egress": "deny", "egress_allow": [], "host_ports": []}
            cls.sb = Sandbox.create(NAME, copy=Path(folder), env={"SHARED": "a=b"}, **shape, **network)
        cls.addClassCleanup(cls.sb.remove)

    def test_commands(self):
        seen = []
        script = 'read -r line; echo "$line $SHARED $OWN $PWD"; echo warning >&2; exit 3'
        result = self.sb.exec(script, stdin="é\n", env={"OWN": "1"}, cwd="/tmp", on_stderr=seen.append)
        self.assertEqual((result.exit_code, result.stdout, seen), (3, "é a=b 1 /tmp\n", ["warning\n"]))
        result = self.sb.exec(["sleep", "600"], timeout_seconds=0.2)
        self.assertEqual((result.exit_code, result.timed_out), (124, True))
        # The command never ends, so this output was streamed.
        with self.assertRaises(ZeroDivisionError):
            self.sb.exec("echo early; sleep 600", on_stdout=lambda _: 1 / 0)

    def test_files(self):
        files, data = self.sb.filesystem, os.urandom(1200000)
        files.write("/tmp/new/folder/data", data)
        self.assertTrue(files.read_bytes("/tmp/new/folder/data") == data)
        self.assertEqual(files.read("link"), "copied\n")
        files.write("notes/a.txt", "new\n", mode=0o755)
        self.assertEqual(self.sb.diff(), [Change("notes/a.txt", "added")])
        self.assertRegex(self.sb.patch(), rb"(?s)mode 100755.*\+new\n")

    def test_changes_go_both_ways(self):
        folder = Path(self.new_folder())
        (folder / "a").write_text("1\n2\n3\n4\n")
        (folder / "secret").write_text("")
        (folder / ".env").write_text("")
        (folder / ".gitignore").write_text(".env\n")
        with self.assertWarnsRegex(RuntimeWarning, r"secrets.*\.env"):
            sb = Sandbox.create(NAME + "-loop", copy=folder, exclude=["secret"])
        self.addCleanup(sb.remove)
        (folder / "b").write_text("host\n")
        self.assertEqual(sb.sync().changes, [Change("b", "added")])
        result = sb.explore(["! test -e secret && sed -i s/1/one/ a && echo >c", "false"], promote=True)
        self.assertEqual([(o.lines_added, o.lines_removed) for o in result.outcomes], [(2, 1), (0, 0)])
        with result.winner, result.outcomes[0].sandbox:  # they are the parent, which stays
            pass
        self.assertEqual([(c.id, c.automatic) for c in sb.checkpoints()], [(result.checkpoint, True)])
        seen = sb.compare(paths=["a"], patch=True)
        self.assertEqual((seen.files[0].lines_added, seen.lines_removed, b"+one" in seen.patch), (1, 1, True))
        (folder / "a").write_text("1\n2\n3\nfour\n")
        self.fails("conflict", sb.sync)
        self.fails("conflict", sb.apply, folder, merge=True, expect=seen.digest)
        self.assertEqual(sb.apply(folder, paths=["a"], merge=True, expect=seen.digest).merged, ["a"])
        self.assertEqual((folder / "a").read_text(), "one\n2\n3\nfour\n")
        self.fails("invalid_argument", sb.apply, folder, branch="no-repository")
        self.fails("invalid_argument", sb.apply, folder, paths="a")

    def test_a_copy_needs_the_command_only_to_exclude(self):
        folder = Path(self.new_folder())
        (folder / ".git").mkdir()
        (folder / ".git/config").write_text("a token")
        (folder / ".git/HEAD").write_text("")
        self.setenv(KOSA8_BIN=str(folder / "missing"))
        self.fails("unavailable", Sandbox.create, NAME + "-plain", copy=folder, exclude=["x"])
        with Sandbox.create(NAME + "-plain", copy=folder) as sb:
            self.assertEqual(sb.exec("ls .git").stdout, "HEAD\n")

    def test_copies_keep_a_running_server(self):
        self.sb.filesystem.write("/tmp/www/page", "before")
        self.assertTrue(self.sb.exec("httpd -p 8080 -h /tmp/www").ok)
        with self.sb.fork(prefix=NAME + "-copy")[0] as copy:
            point = copy.checkpoint("served")
            copy.filesystem.write("/tmp/www/page", "after")
            self.assertEqual(copy.rewind(point).label, "served")
            self.assertEqual([c.id for c in copy.checkpoints()], [point.id])
            self.assertEqual(copy.snapshot(NAME).name, NAME)
        with Sandbox.restore(NAME, NAME + "-restored") as restored:
            port = restored.publish(8080, int(os.environ.get("KOSA8_TEST_PORT", "0")))
            self.assertEqual(restored.info().ports, [port])
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port.host}/page") as response:
                self.assertEqual(response.read(), b"before")
        self.assertIn(NAME, [snapshot.name for snapshot in kosa8.list_snapshots()])
        kosa8.remove_snapshot(NAME)
        self.assertEqual(names(NAME + "-"), [])

    def test_commands_and_functions_together(self):
        source, fix = "broken\n", "fixed\n"
        with Sandbox.create(image=os.environ.get("KOSA8_TEST_IMAGE")) as sb:
            sb.filesystem.write("/workspace/app.py", source)
            sb.filesystem.write("/bin/make", '#!/bin/sh\necho "$1 $STRICT"; exit 2\n', mode=0o755)
            sb.filesystem.write("/bin/pytest", "#!/bin/sh\necho 1 passed\n", mode=0o755)

            def attempt(branch):
                branch.filesystem.write("/workspace/app.py", fix)
                return branch.exec("pytest -q", timeout_seconds=60)

            strict = Candidate.shell("strict", "make check", env={"STRICT": "1"}, timeout_s=120)
            result = sb.explore(
                ["make check", strict, Candidate.call("fix", attempt)],
                score_fn=lambda branch, outcome: float(outcome.ok),
                max_concurrency=4,
            )
        with result.winner:
            self.assertEqual(result.winner.exec("cat app.py").stdout, fix)
            self.assertEqual(names(sb.name), [result.winner.name])
        best, *rest = result.outcomes
        self.assertEqual((best.label, best.exit_code, best.value.stdout), ("fix", None, "1 passed\n"))
        self.assertEqual(best.files_changed, [Change("app.py", "modified")])
        self.assertEqual(sorted((o.exit_code, o.stdout_tail) for o in rest), [(2, "check \n"), (2, "check 1\n")])
        self.assertIn("*" + result.winner.name, result.table())

    def test_functions_and_scorers_run_at_once_and_fail_alone(self):
        bodies, scorers = threading.Barrier(2, timeout=60), threading.Barrier(2, timeout=60)

        def score(branch, outcome):
            scorers.wait()
            return -1 / outcome.value  # the barrier gave one body 0, and the other 1

        meet = Candidate.call("meet", lambda _: bodies.wait())
        result = self.sb.explore([meet, meet], score_fn=score)
        self.assertEqual([(o.ok, o.value, o.score) for o in result.outcomes], [(True, 0, 0), (True, 1, -1)])
        self.assertIn("ZeroDivisionError", result.outcomes[0].error)
        self.assertEqual((result.winner, names(NAME + "-")), (None, []))
        self.assertIn("-1 / outcome.value", result.outcomes[0].traceback)
        self.assertIn("ZeroDivisionError", result.warnings[0])
        self.assertIn("ok (scorer failed)", result.table())

    def test_success_can_be_demanded(self):
        failing = Candidate.call("failing", lambda branch: branch.exec("exit 3"))
        result = self.sb.explore([failing, "true"], score_fn=lambda _, o: -o.index, any_score=True)
        with result.winner:
            self.assertEqual([(o.index, o.cause) for o in result.outcomes], [(2, None), (1, "exec_failed")])
            with self.assertWarnsRegex(RuntimeWarning, "main container ended"):
                self.assertIn("ended", result.winner.exec("reboot -f").warning)

    def test_options_of_an_explore(self):
        options = {"env": {"SCORE": "2.5"}, "cwd": "/tmp", "timeout_seconds": 60, "ttl_seconds": 3600}
        result = self.sb.explore(
            ['[ "$PWD" = /tmp ]', "sleep 600"],
            score_command="echo $SCORE",
            first_success=True,
            keep_all=True,
            **options,
        )
        for outcome in result.outcomes:
            outcome.sandbox.remove()
        self.assertRegex(result.table(), r"ok +2\.5 .*\n.* stopped +0 ")

    def test_ctrl_c_leaves_no_branch(self):
        interrupt = Candidate.call("", lambda _: os.kill(os.getpid(), signal.SIGINT))
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        with self.assertRaises(KeyboardInterrupt):
            self.sb.explore(["sleep 600", interrupt])
        self.assertEqual(names(NAME + "-"), [])

    def test_jobs(self):
        done = kosa8.Job.get(self.sb.exec("echo out; exit 3", detach=True).job).exec_result()
        self.assertEqual((done.exit_code, done.stdout), (3, "out\n"))
        self.fails("invalid_argument", self.sb.start_explore, lambda _: None)
        job = self.sb.start_explore(["echo new >j; echo said", Candidate.shell("slow", "sleep 600")])
        self.assertEqual(job.logs(1, follow=True), "said\n")
        self.assertEqual((job.keep(1).state, job.cancel("slow").branches[1].verdict), ("running", "canceled"))
        result = job.result()
        with result.winner:
            self.assertRegex(result.table(), r"canceled +\d+ms +slow")
            self.assertEqual(json.loads(json.dumps(result.to_dict()))["winner"], result.winner.name)
        self.assertIn(b"+new", job.patch(1))
        self.assertIn(job.id, [info.id for info in kosa8.list_jobs()])
        job.remove()
        self.fails("not_found", job.wait)

    def test_one_bare_function_and_plain_data(self):
        def attempt(branch):
            looped = [branch, branch.exec("true"), float("nan"), object]
            looped.append(looped)
            return looped

        result = self.sb.explore(attempt)
        result.winner.remove()
        plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))["outcomes"][0]
        self.assertEqual((plain["label"], plain["value"][0], plain["value"][4]), ("attempt", plain["name"], "..."))

    def test_ports_stop_and_start(self):
        self.fails("not_found", Sandbox.create, secrets=["ABSENT"])
        with self.assertRaisesRegex(kosa8.Kosa8Error, "is no CPU baseline"):
            Sandbox.create(cpu_baseline="v3")
        with self.assertRaisesRegex(kosa8.Kosa8Error, "lacks dockerd"):
            Sandbox.create(docker=True)
        with Sandbox.create(NAME + "-ports", ports=[8080]) as sb:
            self.assertEqual([port.guest for port in sb.info().ports], [8080])
            sb.stop()
            self.fails("wrong_state", sb.exec, "true")
            sb.start()
            self.assertTrue(sb.exec("true").ok)

    def test_asyncio(self):
        async def main():
            met, started, abandoned = asyncio.Event(), asyncio.Event(), asyncio.Event()

            async def first(branch):
                await met.wait()  # which only a function on this loop can do
                return await branch.filesystem.read("/tmp/async")

            async def second(_):
                met.set()
                try:
                    await asyncio.sleep(600)
                finally:
                    abandoned.set()

            async def score(branch, outcome):
                return float(outcome.ok and (await branch.exec("true")).ok)

            async with (await (await aio.Sandbox.get(NAME)).fork(prefix=NAME + "-aio"))[0] as sb:
                await sb.filesystem.write("/tmp/async", "text")
                result = await sb.explore([first, Candidate.call("b", second)], score_fn=score, first_success=True)
                await abandoned.wait()
                self.assertEqual([o.value for o in result.outcomes], ["text", None])
                await result.winner.remove()
                task = asyncio.create_task(sb.exec("echo go; exec sleep 600", on_stdout=lambda _: started.set()))
                await started.wait()
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                self.assertTrue((await sb.exec("while pidof sleep; do :; done", timeout_seconds=60)).ok)
                self.assertIsNone((await (await sb.start_explore("false")).result()).winner)

        asyncio.run(main())
        self.assertEqual(names(NAME + "-aio"), [])
        for blocking, mirror in [(Sandbox, aio.Sandbox), (kosa8.Job, aio.Job), (kosa8.Filesystem, aio.Filesystem)]:
            self.assertEqual([name for name in dir(blocking) if name[0] != "_" and not hasattr(mirror, name)], [])

    def test_bad_input(self):
        sb = self.sb
        calls = {
            "create": Sandbox.create,
            "create-cpus": lambda cpus: Sandbox.create(cpus=cpus),
            "create-egress": lambda egress: Sandbox.create(egress=egress),
            "create-image": lambda image: Sandbox.create(image=image),
            "create-copy": lambda copy: Sandbox.create(copy=copy),
            "restore": Sandbox.restore,
            "remove": lambda name: Sandbox.get(name).remove(),
            "exec-timeout": lambda seconds: sb.exec("true", timeout_seconds=seconds),
            "read": sb.filesystem.read,
            "fork": sb.fork,
            "explore": lambda count: sb.explore(["true"] * count),
            "rewind": sb.rewind,
            "snapshot": sb.snapshot,
            "publish": sb.publish,
        }
        text = (TESTDATA / "bad-input.json").read_text().replace("$SANDBOX", NAME).replace("$DIR", str(TESTDATA))
        for case in json.loads(text):
            with self.subTest(**case):
                self.fails(case["code"], calls[case["call"]], case["argument"])
