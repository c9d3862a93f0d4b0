import json
import os
import pickle
import struct
import subprocess
import threading
from pathlib import Path

from fake import TESTDATA, Case

import kosa8
from kosa8 import Candidate, Sandbox
from kosa8._endpoint import Endpoint

EXIT = {"exit_code": 0, "timed_out": False, "duration_ms": 1, "added_later": True}
EXPLORED = json.loads((TESTDATA / "explore.json").read_text())


class Streams(Case):
    def test_characters_and_frames_may_be_split_anywhere(self):
        def script(peer):
            for byte in b"".join(struct.pack(">cIB", b"O", 1, byte) for byte in "é€".encode()):
                peer.sock.sendall(bytes([byte]))
            peer.send("?", b"a kind from a later daemon")
            peer.send("R", EXIT)

        self.fake(script)
        seen = []
        result = Sandbox.get("web").exec("x", on_stdout=seen.append)
        self.assertEqual((seen, result.stdout, result.truncated), (["é", "€"], "é€", False))

    def test_a_flood_is_cut_on_a_character_and_flagged(self):
        def script(peer):
            for _ in range(40):
                peer.send("O", "€".encode() * 80000)
            peer.send("R", EXIT)

        self.fake(script)
        result = Sandbox.get("web").exec("x")
        self.assertEqual((result.truncated, len(result.stdout), set(result.stdout)), (True, (8 << 20) // 3, {"€"}))

    def test_input_waits_for_credit_and_an_error_ends_it(self):
        def script(peer):
            self.assertEqual(sum(len(peer.receive()[1]) for _ in range(4)), 1 << 20)
            peer.send("X", {"error": {"code": "resource_exhausted", "message": "the disk is full"}})
            self.assertEqual(peer.reader.read(), b"")
            done.set()

        done = threading.Event()
        self.fake(script)
        error = self.fails("resource_exhausted", Sandbox.get("web").filesystem.write, "f", bytes(4 << 20))
        self.assertTrue(done.wait(30))
        self.assertEqual(pickle.loads(pickle.dumps(error)).message, "the disk is full")

    def test_a_read_past_its_limit_is_cancelled(self):
        def script(peer):
            peer.send("O", b"12345")
            self.assertEqual(peer.receive()[0], "S")
            peer.send("X", {"error": {"code": "canceled", "message": ""}})

        self.fake(script)
        self.fails("resource_exhausted", Sandbox.get("web").filesystem.read, "f", max_bytes=4)

    def test_a_daemon_that_hangs_up_is_unavailable(self):
        self.fake(lambda peer: peer.send("O", b"half a file"))
        self.fails("unavailable", Sandbox.get("web").filesystem.read, "f")

    def test_what_json_would_change_is_refused(self):
        self.fake(self.fail)
        run = Sandbox.get("web").exec
        for options in [{"timeout_seconds": float("nan")}, {"env": {"A=B": "C"}}, {"env": {"A": 1}}, {"cwd": "\udcff"}]:
            self.fails("invalid_argument", run, "x", **options)


class Explore(Case):
    def test_the_table_is_the_command_lines(self):
        def script(peer):
            self.assertEqual(peer.request["max_concurrency"], 4)
            peer.send("R", EXPLORED)

        self.fake(script)
        result = Sandbox.get("web").explore(["a", "b"])
        self.assertEqual(result.table(), (TESTDATA / "explore.txt").read_text("utf-8"))
        self.assertEqual(
            [o.sandbox and o.sandbox.name for o in result.outcomes], [result.winner.name, None, None, None]
        )

    def test_whatever_a_function_does_it_gets_a_reply(self):
        class Unprintable(Exception):
            def __str__(self):
                raise ValueError

        def throw(error):
            raise error

        async def never_awaited(branch):
            pass

        functions = [lambda _: throw(SystemExit()), lambda _: throw(Unprintable()), never_awaited]
        functions.append(lambda _: throw(ValueError("\udcff")))
        replies = []

        def script(peer):
            for index in range(1, 5):
                peer.send("C", {"id": index, "kind": "candidate", "index": index, "branch": "b"})
            peer.send("C", {"id": 5, "kind": "score", "index": 1, "branch": "b", "outcome": EXPLORED["branches"][0]})
            replies.extend(json.loads(peer.receive()[1]) for _ in range(5))
            peer.send("R", EXPLORED)

        self.fake(script)
        Sandbox.get("web").explore([Candidate.call("", f) for f in functions], score_fn=lambda *_: float("inf"))
        self.assertEqual(sorted(reply["id"] for reply in replies if reply["error"]), [1, 2, 3, 4, 5])

    def test_an_abandoned_function_loses_its_branch(self):
        running, codes, done = threading.Event(), [], threading.Event()

        def stubborn(branch):
            codes.extend(self.fails("canceled", branch.exec, "sleep").code for _ in range(2))
            done.set()

        def script(peer):
            if "args" in peer.request:
                running.set()
                return peer.reader.read()
            peer.send("C", {"id": 1, "kind": "candidate", "index": 1, "branch": "b"})
            running.wait(30)
            peer.send("N", {"id": 1})
            self.assertTrue(done.wait(30))
            peer.send("R", EXPLORED)

        self.fake(script)
        Sandbox.get("web").explore([Candidate.call("", stubborn), "b"])
        self.assertEqual(codes, ["canceled", "canceled"])


class Connecting(Case):
    def test_the_daemon_is_started_when_it_is_needed(self):
        self.new_home()
        self.addCleanup(subprocess.run, ["kosa8", "daemon", "stop"], check=True, capture_output=True)
        self.assertEqual((kosa8.list_sandboxes(), kosa8.list_snapshots()), ([], []))
        self.fails("not_found", Sandbox.get, "missing")

    def test_the_command_pulls_an_image_that_needs_a_login(self):
        def script(peer):
            if peer.request["image"] == "sha256:abc":
                return peer.send("R", {"name": "pulled"})
            peer.send("X", {"error": {"code": "unauthorized", "message": "log in"}})

        self.fake(script)
        program = Path(os.environ["KOSA8_HOME"], "kosa8")
        program.write_text(
            """#!/bin/sh\n[ "$*" = "--json image pull -- private" ] && echo '{"digest": "sha256:abc"}'"""
        )
        program.chmod(0o700)
        self.setenv(KOSA8_BIN=str(program))
        self.assertEqual(Sandbox.create(image="private").name, "pulled")

    def test_a_missing_command_says_what_to_do(self):
        self.setenv(KOSA8_BIN=self.new_home() + "/missing")
        self.assertIn("KOSA8_BIN", self.fails("unavailable", kosa8.list_sandboxes).message)

    def test_no_daemon_is_started_for_another_host(self):
        self.setenv(KOSA8_HOST="unix://" + self.new_home(KOSA8_BIN="false") + "/other.sock")
        self.assertIn("cannot reach", self.fails("unavailable", kosa8.list_sandboxes).message)

    def test_a_token_is_never_sent_in_the_clear_or_as_two_headers(self):
        # An Endpoint does not connect when it is made.
        for host, token in [("http://kosa8.invalid:1", "t"), ("ftp://localhost", "t"), ("localhost:1", "a\r\nB: c")]:
            self.fails("invalid_argument", Endpoint, {"KOSA8_HOST": host, "KOSA8_TOKEN": token})
