// Sends a folder's contents as a POSIX tar archive. Paths are Buffers, since a file's name need not be UTF-8.
import { once } from "node:events";
import { type BigIntStats, constants, existsSync } from "node:fs";
import { lstat, open, readdir, readlink, realpath, stat } from "node:fs/promises";
import { text } from "node:stream/consumers";

import type { Endpoint } from "./endpoint.js";
import { Kosa8Error, hostError, invalid, parseError } from "./errors.js";
import type { Stream } from "./stream.js";

const block = 512;
const slash = Buffer.from("/");

/** Returns the folder's path without links. */
export async function checkFolder(folder: string): Promise<string> {
  const stats = await stat(folder).catch(() => undefined);
  if (!stats?.isDirectory()) throw invalid(`cannot copy ${JSON.stringify(folder)}: it is not a folder`);
  return realpath(folder);
}

/** Has the kosa8 command pack it, which asks git. A folder with nothing to exclude can do without. */
export async function sendFolder(
  endpoint: Endpoint,
  stream: Stream,
  folder: string,
  exclude: readonly string[],
): Promise<void> {
  const args = ["pack", ...exclude.map((pattern) => `--exclude=${pattern}`), "--", folder];
  const packer = await endpoint.start(args).catch((error: unknown) => {
    if (exclude.length > 0 || existsSync(`${folder}/.kosa8ignore`)) throw error;
  });
  if (!packer) return sendPlainly(stream, folder);
  const ended = Promise.all([text(packer.stderr), once(packer, "close")]);
  for await (const part of packer.stdout) {
    if (!(await stream.write(part as Buffer))) return void packer.kill();
  }
  const lines = (await ended)[0].split("\n").filter(Boolean);
  if (packer.exitCode !== 0) throw parseError(lines.at(-1) ?? "", `kosa8 pack failed: ${lines.join(" ").slice(-2000)}`);
  for (const line of lines) process.emitWarning((JSON.parse(line) as { warning: string }).warning, "Kosa8Warning");
}

/** Links inside the folder are not followed. Sockets, pipes, devices, and git's settings and logs are left out. */
async function sendPlainly(stream: Stream, folder: string): Promise<void> {
  try {
    for await (const part of entries(await realpath(folder, "buffer"), Buffer.from("."))) {
      if (!(await stream.write(part))) return;
    }
  } catch (error) {
    throw hostError(error);
  }
  await stream.write(Buffer.alloc(2 * block));
}

async function* entries(path: Buffer, name: Buffer): AsyncGenerator<Buffer> {
  if (/\/\.git\/(.*\/)?(config|config\.worktree|logs)$/.test(name.toString())) return;
  const stats = await lstat(path, { bigint: true });
  if (stats.isDirectory()) {
    yield entry("5", stats, { path: Buffer.concat([name, slash]) });
    for (const child of (await readdir(path, "buffer")).sort(Buffer.compare)) {
      yield* entries(Buffer.concat([path, slash, child]), Buffer.concat([name, slash, child]));
    }
  } else if (stats.isSymbolicLink()) {
    yield entry("2", stats, { path: name, linkpath: await readlink(path, "buffer") });
  } else if (stats.isFile()) {
    yield entry("0", stats, { path: name, size: String(stats.size) });
    yield* fileContents(path, Number(stats.size));
    yield padding(Number(stats.size));
  }
}

async function* fileContents(path: Buffer, size: number): AsyncGenerator<Buffer> {
  const file = await open(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    for (let left = size; left > 0; ) {
      const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(Math.min(left, 256 << 10)));
      if (bytesRead === 0) {
        throw new Kosa8Error("conflict", `${path} shrank while it was being read; try again once nothing writes to it`);
      }
      left -= bytesRead;
      yield buffer.subarray(0, bytesRead);
    }
  } finally {
    await file.close();
  }
}

/** Names, sizes and times all go in an extended header, which has no limit on their length or precision. */
function entry(type: string, stats: BigIntStats, fields: Record<string, Buffer | string>): Buffer {
  const time = stats.mtimeNs > 0n ? stats.mtimeNs : 0n;
  const mtime = `${time / 1_000_000_000n}.${String(time % 1_000_000_000n).padStart(9, "0")}`;
  const records = Buffer.concat(Object.entries({ ...fields, mtime }).map(([key, value]) => record(key, value)));
  const mode = Number(stats.mode) & 0o7777;
  return Buffer.concat([header("x", 0, records.length), records, padding(records.length), header(type, mode, 0)]);
}

function record(key: string, value: Buffer | string): Buffer {
  const rest = Buffer.concat([Buffer.from(` ${key}=`), Buffer.from(value), Buffer.from("\n")]);
  // The length counts its own digits.
  const length = rest.length + String(rest.length + String(rest.length).length).length;
  return Buffer.concat([Buffer.from(String(length)), rest]);
}

function header(type: string, mode: number, size: number): Buffer {
  const bytes = Buffer.alloc(block);
  const octal = (value: number, digits: number): string => value.toString(8).padStart(digits, "0");
  bytes.write("entry", 0);
  bytes.write(octal(mode, 7), 100);
  bytes.write(octal(size, 11), 124);
  bytes.write(`${" ".repeat(8)}${type}`, 148);
  bytes.write("ustar\u000000", 257);
  const checksum = bytes.reduce((sum, byte) => sum + byte, 0);
  bytes.write(`${octal(checksum, 6)}\0`, 148);
  return bytes;
}

function padding(size: number): Buffer {
  return Buffer.alloc((block - (size % block)) % block);
}
