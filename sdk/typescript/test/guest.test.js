// These need a daemon that can run guests, and take KOSA8_TEST_NAME, KOSA8_TEST_IMAGE and KOSA8_TEST_PORT.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, before, describe, it } from "node:test";

import { Sandbox, listJobs, listSandboxes, listSnapshots, removeSnapshot } from "kosa8";

import { event, fails, testdata } from "./fake.js";

const name = process.env.KOSA8_TEST_NAME ?? "typescript-sdk-test";
const names = async (prefix) => (await listSandboxes()).map((info) => info.name).filter((n) => n.startsWith(prefix));

/** Makes two callers wait for each other, and gives one 0 and the other 1. */
function barrier() {
  const full = event();
  let arrived = 0;
  return async () => {
    const place = arrived++;
    if (place === 1) full.set();
    await full;
    return place;
  };
}

describe("a guest", () => {
  const folder = mkdtempSync(`${tmpdir()}/kosa8-test-`);
  let sb;
  before(async () => {
    const long = `deep/${"é".repeat(100)}`;
    mkdirSync(`${folder}/deep`);
    writeFileSync(`${folder}/${long}`, "#!/bin/sh\necho copied\n", { mode: 0o755 });
    writeFileSync(`${folder}/empty`, "");
    symlinkSync(long, `${folder}/link`);
    const shape = { cpus: 2, memoryBytes: 2 * 2 ** 30, diskBytes: 16 * 2 ** 30, ttlSeconds: 3600 };
    const network = { egress: "deny", egressAllow: [], hostPorts: [] };
    sb = await Sandbox.create({ name, copy: folder, env: { SHARED: "a=b" }, ...shape, ...network });
  });
  after(async () => {
    rmSync(folder, { recursive: true });
    await sb?.remove();
  });

  it("runs commands", async () => {
    const seen = [];
    const script = 'read -r line; echo "$line $SHARED $OWN $PWD"; /workspace/link >&2; exit 3';
    const options = { stdin: "é\n", env: { OWN: "1" }, cwd: "/tmp", onStderr: (text) => seen.push(text) };
    const result = await sb.exec(script, options);
    assert.deepEqual([result.exitCode, result.stdout, seen], [3, "é a=b 1 /tmp\n", ["copied\n"]]);
    const late = await sb.exec(["sleep", "600"], { timeoutSeconds: 0.2 });
    assert.deepEqual([late.exitCode, late.timedOut], [124, true]);
    // The command never ends, so this output was streamed.
    await assert.rejects(sb.exec("echo early; sleep 600", { onStdout: () => assert.fail("seen") }), /seen/);
  });

  it("has jobs", async () => {
    const done = await (await Sandbox.job((await sb.exec("echo out; exit 3", { detach: true })).job)).execResult();
    assert.deepEqual([done.exitCode, done.stdout], [3, "out\n"]);
    await assert.rejects(sb.startExplore(() => 1), { code: "invalid_argument" });
    const job = await sb.startExplore(["echo new >j; echo said", { label: "slow", command: "sleep 600" }]);
    assert.equal(await job.logs(1, { follow: true }), "said\n");
    await assert.rejects(job.wait({ signal: AbortSignal.timeout(50) }), { code: "canceled" });
    assert.equal((await job.keep(1)).state, "running");
    assert.equal((await job.cancel("slow")).branches[1].verdict, "canceled");
    const result = await job.result();
    await result.winner.remove();
    assert.match(result.table(), /canceled +\d+ms +slow/);
    assert.match(Buffer.from(await job.patch(1)).toString(), /\+new/);
    assert.ok((await listJobs()).some(({ id }) => id === job.id));
    await job.remove();
  });

  it("explores one bare function, and gives plain data", async () => {
    const result = await sb.explore(function attempt() {
      return { big: 1n };
    });
    await result.winner.remove();
    const { winner, outcomes } = JSON.parse(JSON.stringify(result.toPlain()));
    assert.deepEqual([outcomes[0].label, outcomes[0].sandbox, outcomes[0].value], ["attempt", winner, "{ big: 1n }"]);
  });

  it("publishes at create, stops and starts", async () => {
    await assert.rejects(Sandbox.create({ secrets: ["ABSENT"] }), { code: "not_found" });
    await assert.rejects(Sandbox.create({ docker: true }), /lacks dockerd/);
    await assert.rejects(Sandbox.create({ cpuBaseline: "v3" }), /is no CPU baseline/);
    const other = await Sandbox.create({ name: `${name}-ports`, ports: [8080] });
    assert.equal((await other.info()).ports[0].guest, 8080);
    await other.stop();
    await assert.rejects(other.exec("true"), { code: "wrong_state" });
    await other.start();
    await other.remove();
  });

  it("has files", async () => {
    const data = randomBytes(1200000);
    await sb.filesystem.write("/tmp/new/folder/data", data);
    assert.ok(data.equals(await sb.filesystem.readBytes("/tmp/new/folder/data")));
    await sb.filesystem.write("notes/a.txt", "new\n", { mode: 0o755 });
    assert.deepEqual(await sb.diff(), [{ path: "notes/a.txt", change: "added" }]);
    assert.match(Buffer.from(await sb.patch()).toString(), /mode 100755.*\+new\n/s);
  });

  it("carries changes both ways", async (t) => {
    const host = `${folder}/loop`;
    mkdirSync(host);
    const files = { a: "1\n2\n3\n4\n", secret: "", ".env": "", ".gitignore": ".env\n" };
    for (const [file, text] of Object.entries(files)) writeFileSync(`${host}/${file}`, text);
    const warned = once(process, "warning");
    const box = await Sandbox.create({ name: `${name}-loop`, copy: host, exclude: ["secret"] });
    t.after(() => box.remove());
    assert.match((await warned)[0].message, /secrets.*\.env/);
    writeFileSync(`${host}/b`, "host\n");
    assert.deepEqual((await box.sync()).changes, [{ path: "b", change: "added" }]);
    const result = await box.explore(["! test -e secret && sed -i s/1/one/ a && echo >c", "false"], { promote: true });
    assert.deepEqual(result.outcomes.flatMap((o) => [o.linesAdded, o.linesRemoved]), [2, 1, 0, 0]);
    for (const parent of [result.winner, result.outcomes[0].sandbox]) await parent[Symbol.asyncDispose]();
    assert.deepEqual((await box.checkpoints()).map((c) => [c.id, c.automatic]), [[result.checkpoint, true]]);
    const { digest, patch, linesRemoved } = await box.compare({ paths: ["a"], patch: true });
    assert.deepEqual([linesRemoved, Buffer.from(patch).includes("+one")], [1, true]);
    writeFileSync(`${host}/a`, "1\n2\n3\nfour\n");
    await fails("conflict", box.sync());
    await fails("conflict", box.apply(host, { merge: true, expect: digest }));
    assert.deepEqual((await box.apply(host, { paths: ["a"], merge: true, expect: digest })).merged, ["a"]);
    assert.equal(readFileSync(`${host}/a`, "utf8"), "one\n2\n3\nfour\n");
    await fails("invalid_argument", box.apply(host, { branch: "no-repository" }));
    await fails("invalid_argument", box.apply(host, { paths: "a" }));
  });

  it("needs the command for a copy only to exclude", async (t) => {
    const host = `${folder}/plain`;
    mkdirSync(`${host}/.git`, { recursive: true });
    for (const file of ["config", "HEAD"]) writeFileSync(`${host}/.git/${file}`, "");
    const program = process.env.KOSA8_BIN ?? "";
    t.after(() => (process.env.KOSA8_BIN = program));
    process.env.KOSA8_BIN = `${host}/missing`;
    await fails("unavailable", Sandbox.create({ name: `${name}-plain`, copy: host, exclude: ["x"] }));
    const box = await Sandbox.create({ name: `${name}-plain`, copy: host });
    t.after(() => box.remove());
    assert.equal((await box.exec("ls .git")).stdout, "HEAD\n");
  });

  it("keeps a running server in its copies", async () => {
    await sb.filesystem.write("/tmp/www/page", "before");
    assert.ok((await sb.exec("httpd -p 8080 -h /tmp/www")).ok);
    const [copy] = await sb.fork(1, { prefix: `${name}-copy` });
    const point = await copy.checkpoint("served");
    await copy.filesystem.write("/tmp/www/page", "after");
    assert.equal((await copy.rewind(point)).label, "served");
    assert.equal((await copy.checkpoints())[0].id, point.id);
    assert.ok((await copy.snapshot(name)).sizeBytes > 0);
    await copy.remove();
    const restored = await Sandbox.restore(name, { name: `${name}-restored` });
    const port = await restored.publish(8080, Number(process.env.KOSA8_TEST_PORT ?? 0));
    assert.deepEqual((await restored.info()).ports, [port]);
    assert.equal(await (await fetch(`http://127.0.0.1:${port.host}/page`)).text(), "before");
    await restored.remove();
    assert.ok((await listSnapshots()).some((snapshot) => snapshot.name === name));
    await removeSnapshot(name);
  });

  it("explores commands and functions together", async () => {
    const sb = await Sandbox.create({ image: process.env.KOSA8_TEST_IMAGE });
    await sb.filesystem.write("/workspace/app.py", "broken\n");
    await sb.filesystem.write("/bin/make", '#!/bin/sh\necho "$1 $STRICT"; exit 2\n', { mode: 0o755 });
    const attempt = async (branch) => {
      await branch.filesystem.write("/workspace/app.py", "fixed\n");
      return branch.exec("echo 1 passed", { timeoutSeconds: 60 });
    };
    const strict = { label: "strict", command: "make check", env: { STRICT: "1" }, timeoutSeconds: 120 };
    const result = await sb.explore(["make check", strict, { label: "fix", fn: attempt }], {
      scoreFn: (branch, outcome) => Number(outcome.ok),
      maxConcurrency: 4,
    });
    await sb.remove();
    assert.equal((await result.winner.exec("cat app.py")).stdout, "fixed\n");
    assert.deepEqual(await names(sb.name), [result.winner.name]);
    await result.winner.remove();
    const [best, ...rest] = result.outcomes;
    assert.deepEqual([best.label, best.exitCode, best.value.stdout], ["fix", null, "1 passed\n"]);
    assert.deepEqual(best.filesChanged, [{ path: "app.py", change: "modified" }]);
    assert.deepEqual(rest.map((o) => `${o.exitCode} ${o.stdoutTail}`).sort(), ["2 check \n", "2 check 1\n"]);
  });

  it("runs functions and scorers at once, and each fails alone", async () => {
    const [fn, scorers] = [barrier(), barrier()];
    const scoreFn = async (branch, outcome) => (await scorers(), -1 / outcome.value);
    const result = await sb.explore([{ fn }, { fn }], { scoreFn });
    assert.deepEqual(
      result.outcomes.map((o) => `${o.ok} ${o.value} ${o.score}`),
      ["true 0 0", "true 1 -1"],
    );
    assert.match(result.outcomes[0].error, /not a finite number/);
    assert.deepEqual([result.winner, await names(`${name}-explore`)], [null, []]);
  });

  it("can demand success", async () => {
    const scoreFn = (_, outcome) => (outcome.index === 3 ? outcome.no.such : -outcome.index);
    const result = await sb.explore([{ fn: (branch) => branch.exec("exit 3") }, "true", "true"], { scoreFn, anyScore: true });
    assert.match((await result.winner.exec("reboot -f")).warning, /main container ended/);
    await result.winner.remove();
    assert.deepEqual(result.outcomes.map((o) => o.cause), [undefined, "scorer_failed", "exec_failed"]);
    assert.match(result.outcomes[1].traceback, /guest\.test\.js/);
  });

  it("takes the options of an explore", async () => {
    const options = { env: { SCORE: "2.5" }, cwd: "/tmp", timeoutSeconds: 60, ttlSeconds: 3600, promote: false };
    const choice = { scoreCommand: "echo $SCORE", firstSuccess: true, keepAll: true };
    const result = await sb.explore(['[ "$PWD" = /tmp ]', "sleep 600"], { ...options, ...choice });
    await Promise.all(result.outcomes.map((o) => o.sandbox.remove()));
    assert.match(result.table(), /ok +2\.5 .*\n.* stopped +0 /);
  });

  it("leaves no branch after an abort", async () => {
    const controller = new AbortController();
    await fails("canceled", sb.explore(["sleep 600", { fn: () => controller.abort() }], { signal: controller.signal }));
    assert.deepEqual(await names(`${name}-explore`), []);
  });

  const calls = {
    create: (name) => Sandbox.create({ name }),
    "create-cpus": (cpus) => Sandbox.create({ cpus }),
    "create-egress": (egress) => Sandbox.create({ egress }),
    "create-image": (image) => Sandbox.create({ image }),
    "create-copy": (copy) => Sandbox.create({ copy }),
    restore: (snapshot) => Sandbox.restore(snapshot),
    remove: async (name) => (await Sandbox.get(name)).remove(),
    "exec-timeout": (timeoutSeconds) => sb.exec("true", { timeoutSeconds }),
    read: (path) => sb.filesystem.read(path),
    fork: (count) => sb.fork(count),
    explore: (count) => sb.explore(Array(count).fill("true")),
    rewind: (to) => sb.rewind(to),
    snapshot: (name) => sb.snapshot(name),
    publish: (port) => sb.publish(port),
  };
  const cases = JSON.parse(testdata("bad-input.json").replaceAll("$SANDBOX", name).replaceAll("$DIR", folder));
  for (const { call, argument, code } of cases) {
    it(`gives ${code} for ${call} ${argument}`, () => fails(code, calls[call](argument)));
  }
});
