// Collects what a guest sends, within limits.
import { StringDecoder } from "node:string_decoder";

import type { Daemon } from "./daemon.js";
import { Kosa8Error } from "./errors.js";
import type { ExecResult } from "./types.js";

const keptOutput = 8 << 20;

/** Keeps the end of a command's stream, and passes all of it on as text. */
export class Output {
  readonly #listener: ((text: string) => void) | undefined;
  readonly #decoder = new StringDecoder();
  #chunks: Buffer[] = [];
  #held = 0;
  #total = 0;

  constructor(listener: ((text: string) => void) | undefined) {
    this.#listener = listener;
  }

  get truncated(): boolean {
    return this.#total > keptOutput;
  }

  readonly add = (data: Buffer): void => {
    this.#chunks.push(data);
    this.#total += data.length;
    this.#held += data.length;
    if (this.#held > 2 * keptOutput) {
      this.#chunks = [this.#tail()];
      this.#held = keptOutput;
    }
    if (this.#listener) this.#tell(this.#decoder.write(data));
  };

  finish(): string {
    this.#tell(this.#decoder.end());
    const text = this.#tail().toString();
    return this.truncated ? text.replace(/^\ufffd+/, "") : text;
  }

  #tail(): Buffer {
    return Buffer.concat(this.#chunks).subarray(-keptOutput);
  }

  #tell(text: string): void {
    if (text) this.#listener?.(text);
  }
}

/** Makes a streamed call, and keeps all its output. */
export async function collect<T>(
  daemon: Daemon,
  path: string,
  body: object,
  maxBytes = 256 << 20,
): Promise<{ result: T; output: Buffer }> {
  const chunks: Buffer[] = [];
  let size = 0;
  const add = (data: Buffer): void => {
    chunks.push(data);
    if ((size += data.length) > maxBytes) {
      throw new Kosa8Error("resource_exhausted", `there are more than ${maxBytes} bytes to read; raise maxBytes`);
    }
  };
  const result = await daemon.stream<T>(path, body, { handlers: { O: add } });
  return { result, output: Buffer.concat(chunks) };
}

export async function download(daemon: Daemon, path: string, body: object, maxBytes?: number): Promise<Buffer> {
  return (await collect(daemon, path, body, maxBytes)).output;
}

/** Joins the daemon's account of a command's end with its output. */
export function toExecResult(exit: ExecResult, stdout: Output, stderr: Output): ExecResult {
  const { exitCode, timedOut, durationMs, warning, refused, job } = exit;
  return {
    exitCode,
    ok: exitCode === 0,
    stdout: stdout.finish(),
    stderr: stderr.finish(),
    truncated: stdout.truncated || stderr.truncated,
    timedOut,
    durationMs,
    ...(warning ? { warning } : {}),
    ...(refused ? { refused } : {}),
    ...(job ? { job } : {}),
  };
}
