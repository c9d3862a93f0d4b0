// The frames of a streamed call: a kind, a length and a payload. The kinds are described in the API's manual.
import type { Socket } from "node:net";

import { lost, parseError } from "./errors.js";

const headerSize = 5;
const inputFrame = 256 << 10;
const inputWindow = 1 << 20;
const stopTimeoutMs = 30_000;

export type Handlers = Partial<Record<string, (payload: Buffer, stream: Stream) => void>>;

export class Stream {
  /** The JSON of the last frame. */
  readonly result: Promise<string>;
  readonly #socket: Socket;
  readonly #handlers: Handlers;
  #resolve!: (json: string) => void;
  #reject!: (error: unknown) => void;
  #chunks: Buffer[] = [];
  #buffered = 0;
  #needed = headerSize;
  #credit = inputWindow;
  #wakeWriter: () => void = () => {};
  #stopped: { reason: unknown; timer: ReturnType<typeof setTimeout> } | undefined;
  #ended = false;
  // An abort that comes too late gives way to the result, which may name a new sandbox. A handler's failure does not.
  #spoiled = false;

  constructor(socket: Socket, head: Buffer, handlers: Handlers) {
    this.#socket = socket;
    this.#handlers = handlers;
    this.result = new Promise((resolve, reject) => {
      this.#resolve = resolve;
      this.#reject = reject;
    });
    socket.on("data", (chunk: Buffer) => this.#receive(chunk));
    socket.on("error", (error) => this.#end(lost(error)));
    socket.on("close", () => this.#end(lost()));
    socket.resume();
    this.#receive(head);
  }

  send(kind: string, payload: Uint8Array = Buffer.alloc(0)): void {
    if (this.#ended || this.#stopped) return;
    const header = Buffer.alloc(headerSize, kind);
    header.writeUInt32BE(payload.length, 1);
    this.#socket.write(Buffer.concat([header, payload]));
  }

  /** Sends input, never more than the daemon will read at once. It is false once no more is wanted. */
  async write(data: Uint8Array): Promise<boolean> {
    const isOpen = (): boolean => !this.#ended && !this.#stopped;
    for (let start = 0; start < data.length && isOpen(); start += inputFrame) {
      const part = data.subarray(start, start + inputFrame);
      while (this.#credit < part.length && isOpen()) await new Promise<void>((wake) => (this.#wakeWriter = wake));
      this.#credit -= part.length;
      this.send("I", part);
    }
    return isOpen();
  }

  /** Cancels the call. The result fails with reason once the daemon has cleaned up. */
  stop(reason: unknown): void {
    if (this.#ended || this.#stopped) return;
    this.send("S");
    this.#stopped = { reason, timer: setTimeout(() => this.#socket.destroy(), stopTimeoutMs) };
  }

  #end(outcome: string | Error): void {
    if (this.#ended) return;
    this.#ended = true;
    this.#socket.destroy();
    this.#wakeWriter();
    clearTimeout(this.#stopped?.timer);
    if (typeof outcome === "string" && !this.#spoiled) this.#resolve(outcome);
    else this.#reject(this.#stopped ? this.#stopped.reason : outcome);
  }

  #receive(chunk: Buffer): void {
    this.#chunks.push(chunk);
    this.#buffered += chunk.length;
    if (this.#buffered < this.#needed) return;
    let data = Buffer.concat(this.#chunks);
    for (;;) {
      this.#needed = headerSize + (data.length < headerSize ? 0 : data.readUInt32BE(1));
      if (this.#ended || data.length < this.#needed) break;
      this.#dispatch(data.toString("latin1", 0, 1), data.subarray(headerSize, this.#needed));
      data = data.subarray(this.#needed);
    }
    this.#chunks = [data];
    this.#buffered = data.length;
  }

  #dispatch(kind: string, payload: Buffer): void {
    try {
      if (kind === "R") {
        this.#end(payload.toString());
      } else if (kind === "X") {
        this.#end(parseError(payload.toString(), "the daemon's error is unreadable"));
      } else if (kind === "A") {
        this.#credit += payload.readUInt32BE();
        this.#wakeWriter();
      } else if (!this.#spoiled) {
        this.#handlers[kind]?.(payload, this);
      }
    } catch (error) {
      this.#spoiled = true;
      this.stop(error);
    }
  }
}
