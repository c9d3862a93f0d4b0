// A daemon that follows a script, for what the real one cannot be made to do on cue.
import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import http from "node:http";

import { Kosa8Error } from "kosa8";

export const testdata = (name) => readFileSync(new URL(`../../testdata/${name}`, import.meta.url), "utf8");

export function frame(kind, payload) {
  const data = Buffer.isBuffer(payload) ? payload : Buffer.from(JSON.stringify(payload));
  const header = Buffer.alloc(5, kind);
  header.writeUInt32BE(data.length, 1);
  return Buffer.concat([header, data]);
}

async function* frames(socket) {
  let data = Buffer.alloc(0);
  for await (const chunk of socket) {
    data = Buffer.concat([data, chunk]);
    for (let end; data.length >= 5 && data.length >= (end = 5 + data.readUInt32BE(1)); data = data.subarray(end)) {
      yield { kind: data.toString("latin1", 0, 1), payload: data.subarray(5, end) };
    }
  }
}

const homes = [];
process.once("exit", () => homes.forEach((home) => rmSync(home, { recursive: true })));

/** Points KOSA8_HOME at a new folder, by a path that is too long for a socket's address. */
export function newHome(env = {}) {
  const home = mkdtempSync("/tmp/kosa8-test-");
  homes.push(home);
  symlinkSync(".", `${home}/${"h".repeat(110)}`);
  Object.assign(process.env, { KOSA8_HOME: `${home}/${"h".repeat(110)}`, KOSA8_HOST: "", KOSA8_BIN: "", ...env });
  return home;
}

/** Runs script on each streamed call. Any other call finds a sandbox. */
export async function fake(t, script) {
  const scripts = [];
  const server = http.createServer((_, response) => response.end("{}"));
  server.on("upgrade", async (_, socket) => {
    socket.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: kosa8-stream\r\n\r\n");
    const incoming = frames(socket);
    const receive = async () => (await incoming.next()).value;
    const send = (kind, payload) => socket.write(frame(kind, payload));
    const request = JSON.parse((await receive()).payload);
    scripts.push(script({ socket, request, receive, send }).finally(() => socket.end(() => socket.destroy())));
  });
  await once(server.listen(`${newHome({ KOSA8_BIN: "false" })}/daemon.sock`), "listening");
  t.after(() => {
    server.close();
    return Promise.all(scripts);
  });
}

export function fails(code, promise, message = /./) {
  return assert.rejects(promise, (error) => {
    assert.ok(error instanceof Kosa8Error, error);
    assert.equal(error.code, code, error.message);
    assert.match(error.message, message);
    return true;
  });
}

/** Returns a promise with its resolve function as a property. */
export function event() {
  let set;
  return Object.assign(new Promise((resolve) => (set = resolve)), { set });
}
