// Calls the daemon's HTTP API, with one connection for each call.
import http from "node:http";
import type { Socket } from "node:net";
import { text } from "node:stream/consumers";

import { decode, encode } from "./encode.js";
import { Endpoint } from "./endpoint.js";
import { Kosa8Error, lost, parseError } from "./errors.js";
import { type Handlers, Stream } from "./stream.js";

interface StreamOptions {
  handlers?: Handlers;
  /** Sends the input, all but its end mark. */
  input?: (stream: Stream) => Promise<unknown>;
  signal?: AbortSignal;
}

type Answer = { status: number; body: string } | { socket: Socket; head: Buffer };

/** A group of calls that one signal cancels. */
export class Daemon {
  readonly endpoint: Endpoint;
  readonly #signal: AbortSignal | undefined;

  constructor(endpoint = new Endpoint(process.env), signal?: AbortSignal) {
    this.endpoint = endpoint;
    this.#signal = signal;
  }

  until(signal: AbortSignal): Daemon {
    return new Daemon(this.endpoint, signal);
  }

  async call<T>(method: string, path: string, body: object = {}): Promise<T> {
    const data = method === "POST" ? encode(body) : undefined;
    const answer = await this.#request(method, path, { "Content-Type": "application/json" }, data);
    try {
      if ("status" in answer && answer.status === 200) return decode<T>(answer.body);
    } catch {
      // It is not JSON.
    }
    throw refusal(answer);
  }

  /** Makes a streamed call. If it is aborted, or a handler throws, it settles once the daemon has cleaned up. */
  async stream<T>(path: string, body: object, { handlers = {}, input, signal }: StreamOptions): Promise<T> {
    const request = encode(body);
    const signals = [this.#signal, signal].filter((each) => each !== undefined);
    const fired = (): AbortSignal | undefined => signals.find((each) => each.aborted);
    if (fired()) throw aborted(fired());
    const answer = await this.#request("POST", path, { Connection: "Upgrade", Upgrade: "kosa8-stream" });
    if ("status" in answer) throw refusal(answer);
    if (fired()) {
      answer.socket.destroy();
      throw aborted(fired());
    }
    const stream = new Stream(answer.socket, answer.head, handlers);
    stream.send("Q", request);
    input?.(stream).then(
      () => stream.send("Z"),
      (error: unknown) => stream.stop(error),
    );
    const abort = (): void => stream.stop(aborted(fired()));
    for (const each of signals) each.addEventListener("abort", abort);
    try {
      return decode<T>(await stream.result);
    } finally {
      for (const each of signals) each.removeEventListener("abort", abort);
    }
  }

  /** Has the kosa8 command do a call's part on this machine's files. */
  async command<T>(args: readonly string[]): Promise<T> {
    return decode<T>(await this.endpoint.command(args, this.#signal));
  }

  /** Has the kosa8 command fetch what the daemon cannot: local files, and images that need Docker's logins. */
  async withImage<T>(
    ref: string | undefined,
    signal: AbortSignal | undefined,
    call: (ref: string | undefined) => Promise<T>,
  ): Promise<T> {
    if (!ref) return call(ref);
    if (!/^(oci|oci-archive|docker-archive):/.test(ref)) {
      try {
        return await call(ref);
      } catch (error) {
        if (!(error instanceof Kosa8Error && error.code === "unauthorized")) throw error;
      }
    }
    return call(decode<{ digest: string }>(await this.endpoint.command(["image", "pull", "--", ref], signal)).digest);
  }

  async #request(method: string, path: string, headers: Record<string, string>, body?: Buffer): Promise<Answer> {
    const signal = this.#signal;
    if (signal?.aborted) throw aborted(signal);
    const socket = await this.endpoint.connect();
    const abort = (): void => void socket.destroy();
    signal?.addEventListener("abort", abort);
    try {
      signal?.throwIfAborted();
      return await new Promise<Answer>((resolve, reject) => {
        const options = { method, path, headers: { ...this.endpoint.headers(), ...headers } };
        http
          .request({ ...options, createConnection: () => socket })
          .on("error", reject)
          .on("upgrade", (_, __, head) => resolve({ socket: socket.pause(), head }))
          .on("response", (response) => {
            text(response)
              .then((body) => resolve({ status: response.statusCode ?? 0, body }), reject)
              .finally(abort);
          })
          .end(body);
      });
    } catch (error) {
      socket.destroy();
      throw signal?.aborted ? aborted(signal) : lost(error as Error);
    } finally {
      signal?.removeEventListener("abort", abort);
    }
  }
}

function aborted(signal: AbortSignal | undefined): Kosa8Error {
  return new Kosa8Error("canceled", "the call was aborted", { cause: signal?.reason });
}

function refusal(answer: Answer): Kosa8Error {
  const { status, body } = "status" in answer ? answer : { status: 101, body: "" };
  return parseError(body, `the answer, with HTTP status ${status}, is not a kosa8 daemon's`);
}
