// Finds the daemon, starts it if need be, and connects to it.
import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readFile, rm, symlink } from "node:fs/promises";
import net from "node:net";
import { homedir } from "node:os";
import path from "node:path";
import { text } from "node:stream/consumers";
import tls from "node:tls";

import { Kosa8Error, invalid, parseError, systemCode } from "./errors.js";

const connectTimeoutMs = 30_000;
const longestSocketPath = 100;

/** The daemon that the environment named when this was made. */
export class Endpoint {
  readonly #env: Record<string, string | undefined>;
  readonly #host: string;
  readonly #path: string;
  readonly #url: URL | undefined;
  readonly #token: string;

  constructor(env: Record<string, string | undefined>) {
    const home = path.resolve(env.KOSA8_HOME || path.join(homedir(), ".kosa8"));
    this.#env = { ...env, KOSA8_HOME: home };
    this.#host = env.KOSA8_HOST ?? "";
    this.#token = env.KOSA8_TOKEN?.trim() ?? "";
    const isUnix = this.#host.startsWith("unix://");
    this.#path = isUnix ? this.#host.slice("unix://".length) : path.join(home, "daemon.sock");
    if (this.#host && !isUnix) {
      this.#url = parseHost(this.#host);
      if (!this.#token) throw new Kosa8Error("unauthorized", "KOSA8_HOST needs the daemon's token in KOSA8_TOKEN");
      if (/[^ -~]/.test(this.#token)) throw invalid("KOSA8_TOKEN must be printable ASCII");
    }
  }

  headers(): Record<string, string> {
    return this.#url ? { Host: this.#url.host, Authorization: `Bearer ${this.#token}` } : { Host: "localhost" };
  }

  async connect(): Promise<net.Socket> {
    try {
      try {
        return await (this.#url ? dialTcp(this.#url, this.#env.KOSA8_CA_CERT) : dialUnix(this.#path));
      } catch (error) {
        if (this.#host || !["ENOENT", "ECONNREFUSED"].includes(systemCode(error) ?? "")) throw error;
      }
      await this.command(["daemon", "start"]);
      return await dialUnix(this.#path);
    } catch (cause) {
      if (cause instanceof Kosa8Error) throw cause;
      const message = `cannot reach the daemon at ${this.#host || this.#path}: ${(cause as Error).message}`;
      throw new Kosa8Error("unavailable", message, { cause });
    }
  }

  /** Starts the kosa8 command, for what only it can do. */
  async start(args: readonly string[]): Promise<ChildProcessWithoutNullStreams> {
    const program = this.#env.KOSA8_BIN || "kosa8";
    if (args.some((arg) => arg.includes("\0"))) throw invalid("an argument holds a NUL");
    try {
      const child = spawn(program, args, { env: this.#env });
      await once(child, "spawn");
      child.stdin.destroy();
      return child;
    } catch (cause) {
      const message = `cannot run ${program}: ${systemCode(cause)}; put kosa8 on PATH, or set KOSA8_BIN`;
      throw new Kosa8Error("unavailable", message, { cause });
    }
  }

  /** Runs the kosa8 command, and returns its output. */
  async command(args: readonly string[], signal?: AbortSignal): Promise<string> {
    const child = await this.start(["--json", ...args]);
    const abort = (): void => void child.kill();
    signal?.addEventListener("abort", abort);
    if (signal?.aborted) abort();
    const [stdout, stderr] = await Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]);
    signal?.removeEventListener("abort", abort);
    if (child.exitCode === 0) return stdout;
    if (signal?.aborted) throw new Kosa8Error("canceled", "the call was aborted", { cause: signal.reason });
    throw parseError(stdout, `kosa8 ${args[0]} failed: ${stderr.trim().slice(-2000)}`);
  }
}

function parseHost(host: string): URL {
  const hasScheme = host.includes("://");
  const text = hasScheme ? host : `http://${host}`;
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !["http:", "https:"].includes(url.protocol) || url.username || url.pathname !== "/") {
    throw invalid("KOSA8_HOST must be http://127.0.0.1:PORT, https://HOST:PORT or unix:///PATH");
  }
  if (url.protocol === "https:" || /^(localhost|\[::1\]|127(\.\d+){3})$/.test(url.hostname)) return url;
  if (hasScheme) throw invalid("KOSA8_HOST would send the token in the clear; use https://");
  return new URL(`https://${host}`);
}

async function dialTcp(url: URL, caFile: string | undefined): Promise<net.Socket> {
  const secure = url.protocol === "https:";
  const address = { host: url.hostname.replace(/[[\]]/g, ""), port: Number(url.port) || (secure ? 443 : 80) };
  const ca = secure && caFile ? await readFile(caFile).catch(unreadable) : undefined;
  const servername = net.isIP(address.host) ? undefined : address.host;
  const socket = secure ? tls.connect({ ...address, servername, ca }) : net.connect(address);
  socket.setTimeout(connectTimeoutMs, () => socket.destroy(new Error("timed out")));
  await once(socket, secure ? "secureConnect" : "connect");
  return socket.setTimeout(0).setNoDelay();
}

function unreadable(error: Error): never {
  throw invalid(`cannot read KOSA8_CA_CERT: ${error.message}`);
}

async function dialUnix(file: string): Promise<net.Socket> {
  const short = Buffer.byteLength(file) > longestSocketPath ? await mkdtemp("/tmp/kosa8-") : undefined;
  try {
    if (short) await symlink(path.resolve(file), `${short}/sock`);
    const socket = net.connect({ path: short ? `${short}/sock` : file });
    await once(socket, "connect");
    return socket.on("error", () => {}); // until the caller listens, which then finds the socket closed
  } finally {
    if (short) await rm(short, { recursive: true });
  }
}
