import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { pathToFileURL } from "node:url";

import { Sandbox, listSandboxes, listSnapshots } from "kosa8";

import { event, fails, fake, frame, newHome, testdata } from "./fake.js";

const exit = { exit_code: 0, timed_out: false, duration_ms: 1 };
const explored = JSON.parse(testdata("explore.json"));
const web = () => Sandbox.get("web");

test("characters and frames may be split anywhere", async (t) => {
  await fake(t, async ({ socket, send }) => {
    for (const byte of Buffer.concat([...Buffer.from("é€")].map((byte) => frame("O", Buffer.of(byte))))) {
      socket.write(Buffer.of(byte));
      await setImmediate();
    }
    send("?", "a kind from a later daemon");
    send("R", exit);
  });
  const seen = [];
  const result = await (await web()).exec("x", { onStdout: (text) => seen.push(text) });
  assert.deepEqual([seen, result.stdout, result.truncated], [["é", "€"], "é€", false]);
});

test("a flood is cut on a character and flagged", async (t) => {
  await fake(t, async ({ send }) => {
    for (let i = 0; i < 80; i++) send("O", Buffer.from("€".repeat(80000)));
    send("R", exit);
  });
  const result = await (await web()).exec("x");
  assert.ok(result.truncated && result.stdout === "€".repeat((8 << 20) / 3));
});

test("input waits for credit, and an error ends it", async (t) => {
  await fake(t, async ({ receive, send }) => {
    for (let i = 0; i < 4; i++) assert.equal((await receive()).payload.length, 256 << 10);
    send("X", { error: { code: "resource_exhausted", message: "the disk is full" } });
    assert.equal(await receive(), undefined);
  });
  await fails("resource_exhausted", (await web()).filesystem.write("f", Buffer.alloc(4 << 20)), /disk is full/);
});

test("a read past its limit fails, even if the rest has arrived", async (t) => {
  await fake(t, async ({ socket }) => socket.write(Buffer.concat([frame("O", Buffer.from("12345")), frame("R", {})])));
  await fails("resource_exhausted", (await web()).filesystem.read("f", { maxBytes: 4 }));
});

test("a daemon that hangs up is unavailable", async (t) => {
  await fake(t, async ({ send }) => send("O", Buffer.from("half a file")));
  await fails("unavailable", (await web()).filesystem.read("f"));
});

test("what JSON would change is refused, and so is a misspelt option", async (t) => {
  await fake(t, async () => assert.fail("it was sent"));
  const sb = await web();
  for (const options of [{ timeoutSeconds: NaN }, { env: { "A=B": "C" } }, { cwd: "\udcff" }, { timeout: 1 }]) {
    await fails("invalid_argument", sb.exec("x", options));
  }
  await fails("invalid_argument", Sandbox.create({ egres: "deny" }), /egres/);
});

test("an abort that loses the race to a new sandbox does not hide it", async (t) => {
  const controller = new AbortController();
  await fake(t, async ({ receive, send }) => {
    controller.abort();
    assert.equal((await receive()).kind, "S");
    send("R", { name: "late" });
  });
  assert.equal((await Sandbox.create({ signal: controller.signal })).name, "late");
  await fails("canceled", Sandbox.create({ signal: controller.signal }));
});

test("the table is the command line's", async (t) => {
  await fake(t, async ({ request, send }) => {
    assert.equal(request.max_concurrency, 4);
    send("R", explored);
  });
  const result = await (await web()).explore(["a", "b"]);
  assert.equal(result.table(), testdata("explore.txt"));
  assert.deepEqual(
    result.outcomes.map((o) => o.sandbox?.name),
    [result.winner.name, undefined, undefined, undefined],
  );
});

test("whatever a function throws, it gets a reply", async (t) => {
  const thrown = ["", undefined, Object.create(null), new Error("\udcff")];
  const replies = [];
  await fake(t, async ({ receive, send }) => {
    for (const id of [1, 2, 3, 4]) send("C", { id, kind: "candidate", index: id, branch: "b" });
    send("C", { id: 5, kind: "score", index: 1, branch: "b", outcome: explored.branches[0] });
    while (replies.length < 5) replies.push(JSON.parse((await receive()).payload));
    send("R", explored);
  });
  const candidates = thrown.map((error) => ({ fn: () => Promise.reject(error) }));
  await (await web()).explore(candidates, { scoreFn: () => NaN });
  assert.deepEqual(replies.flatMap((reply) => (reply.error ? reply.id : [])).sort(), [1, 2, 3, 4, 5]);
});

test("an abandoned function loses its branch", async (t) => {
  const [running, done] = [event(), event()];
  await fake(t, async ({ request, receive, send }) => {
    if (request.args) {
      running.set();
      assert.equal((await receive()).kind, "S");
      return;
    }
    send("C", { id: 1, kind: "candidate", index: 1, branch: "b" });
    await running;
    send("N", { id: 1 });
    await done;
    send("R", explored);
  });
  const fn = async (branch, signal) => {
    const codeOf = (promise) => promise.catch((error) => error.code);
    done.set([await codeOf(branch.exec("sleep")), await codeOf(branch.info()), signal.aborted]);
  };
  await (await web()).explore([{ fn }, "b"]);
  assert.deepEqual(await done, ["canceled", "canceled", true]);
});

test("the daemon is started when it is needed", async (t) => {
  newHome();
  t.after(() => execFileSync("kosa8", ["daemon", "stop"], { stdio: "pipe" }));
  assert.deepEqual(await Promise.all([listSandboxes(), listSnapshots()]), [[], []]);
  await fails("not_found", Sandbox.get("missing"));
});

test("the command pulls an image that needs a login", async (t) => {
  await fake(t, async ({ request, send }) => {
    if (request.image === "sha256:abc") send("R", { name: "pulled" });
    else send("X", { error: { code: "unauthorized", message: "log in" } });
  });
  const script = `#!/bin/sh\n[ "$*" = "--json image pull -- private" ] && echo '{"digest": "sha256:abc"}'`;
  writeFileSync((process.env.KOSA8_BIN = `${process.env.KOSA8_HOME}/kosa8`), script, { mode: 0o700 });
  assert.equal((await Sandbox.create({ image: "private" })).name, "pulled");
});

test("a missing command says what to do", async () => {
  process.env.KOSA8_BIN = `${newHome()}/missing`;
  await fails("unavailable", listSandboxes(), /KOSA8_BIN/);
});

test("no daemon is started for another host", async () => {
  process.env.KOSA8_HOST = `unix://${newHome({ KOSA8_BIN: "false" })}/other.sock`;
  await fails("unavailable", listSandboxes(), /cannot reach/);
});

test("a token is never sent in the clear, or as two headers", async () => {
  // An Endpoint does not connect when it is made.
  const index = pathToFileURL(createRequire(import.meta.url).resolve("kosa8"));
  const { Endpoint } = await import(new URL("endpoint.js", index));
  for (const [KOSA8_HOST, KOSA8_TOKEN] of [
    ["http://127.kosa8.invalid:1", "t"],
    ["ftp://localhost", "t"],
    ["localhost:1", "a\r\nB: c"],
  ]) {
    assert.throws(() => new Endpoint({ KOSA8_HOST, KOSA8_TOKEN }), { code: "invalid_argument" });
  }
});
