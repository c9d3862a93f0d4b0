/// <reference lib="esnext.disposable" preserve="true" />
import * as changes from "./changes.js";
import { Daemon } from "./daemon.js";
import { contents, environment, milliseconds, refuseUnknown, segment, texts } from "./encode.js";
import { Kosa8Error, invalid } from "./errors.js";
import * as exploring from "./explore.js";
import { type Filesystem, filesystem } from "./filesystem.js";
import * as jobs from "./job.js";
import { Output, download, toExecResult } from "./output.js";
import { checkFolder, sendFolder } from "./pack.js";
import type { Stream } from "./stream.js";
import type {
  Change,
  Checkpoint,
  CreateOptions,
  ExecOptions,
  ExecResult,
  Port,
  SandboxInfo,
  Snapshot,
} from "./types.js";

/**
 * One approach to try. A command runs with sh -c, and is ok if it exits with 0. A function is given the live
 * branch, and is ok if it returns, whatever the value. Its signal fires when explore stops waiting for it.
 */
export type Candidate<Value = unknown> = exploring.Candidate<Sandbox, Value>;
export type ExploreOptions<Value = unknown> = exploring.ExploreOptions<Sandbox, Value>;
/** How one branch did. Its text comes from the guest, and is not escaped. */
export type Outcome<Value = unknown> = exploring.Outcome<Sandbox, Value>;
export type ExploreResult<Value = unknown> = exploring.ExploreResult<Sandbox, Value>;
/** An explore or a detached command. It outlives this program, and a stop and start of the daemon. */
export type Job = jobs.Job<Sandbox>;

/** A Linux microVM. It outlives this program unless it is removed, as `await using` does. */
export class Sandbox {
  readonly name: string;
  readonly filesystem: Filesystem;
  readonly #daemon: Daemon;
  readonly #route: string;
  /** Another handle owns the sandbox, so `await using` leaves it. */
  readonly #borrowed: boolean;

  private constructor(daemon: Daemon, name: string, borrowed = false) {
    this.#borrowed = borrowed;
    this.#daemon = daemon;
    this.#route = `/v1/sandboxes/${segment(name, "not_found")}`;
    this.name = name;
    this.filesystem = filesystem(daemon, this.#route);
  }

  static readonly #handle = (daemon: Daemon, name: string, borrowed?: boolean): Sandbox =>
    new Sandbox(daemon, name, borrowed);

  /** Creates a running sandbox. */
  static async create(options: CreateOptions = {}): Promise<Sandbox> {
    const { name, image, cpus, cpuBaseline, memoryBytes, diskBytes, env, copy, exclude, ...others } = options;
    const { egress, egressAllow, hostPorts, ports, secrets, docker, ttlSeconds, signal, ...rest } = others;
    refuseUnknown(rest);
    if (ports !== undefined && !Array.isArray(ports as unknown)) throw invalid("ports must be an array");
    const patterns = texts("exclude", exclude);
    const origin = copy === undefined ? undefined : await checkFolder(copy);
    const request = {
      name,
      cpus,
      cpu_baseline: cpuBaseline,
      memory_bytes: memoryBytes,
      disk_bytes: diskBytes,
      env: environment(env),
      copy: copy ? [{ origin }] : undefined,
      exclude: patterns.length > 0 ? patterns : undefined,
      egress,
      egress_allow: egressAllow,
      host_ports: hostPorts,
      ports: ports?.map((port) => (typeof port === "number" ? { guest: port } : port)),
      secrets,
      docker,
      ttl_ms: milliseconds(ttlSeconds),
    };
    const daemon = new Daemon();
    const input = copy ? (stream: Stream) => sendFolder(daemon.endpoint, stream, copy, patterns) : undefined;
    const info = await daemon.withImage(image, signal, (ref) =>
      daemon.stream<SandboxInfo>("/v1/sandboxes", { ...request, image: ref }, { input, signal }),
    );
    return new Sandbox(daemon, info.name);
  }

  /** Finds a sandbox that exists already. */
  static async get(name: string): Promise<Sandbox> {
    const sandbox = new Sandbox(new Daemon(), name);
    await sandbox.info();
    return sandbox;
  }

  /** Makes a running sandbox from a snapshot. */
  static async restore(
    snapshot: string,
    options: { name?: string; secrets?: readonly string[]; ttlSeconds?: number } = {},
  ): Promise<Sandbox> {
    const { name, secrets, ttlSeconds, ...rest } = options;
    refuseUnknown(rest);
    const daemon = new Daemon();
    const request = { name, secrets, ttl_ms: milliseconds(ttlSeconds) };
    const info = await daemon.call<SandboxInfo>("POST", `${snapshotRoute(snapshot)}/restore`, request);
    return new Sandbox(daemon, info.name);
  }

  /** Finds a job by its id, or by the start of that. */
  static async job(id: string): Promise<Job> {
    const daemon = new Daemon();
    return jobs.job(daemon, (await jobs.job(daemon, id, Sandbox.#handle).info()).id, Sandbox.#handle);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    try {
      if (!this.#borrowed) await this.remove();
    } catch (error) {
      if (!(error instanceof Kosa8Error && error.code === "not_found")) throw error;
    }
  }

  info(): Promise<SandboxInfo> {
    return this.#daemon.call("GET", this.#route);
  }

  /** Deletes the sandbox, with its disk and checkpoints. Its forks are not affected. */
  async remove(): Promise<void> {
    await this.#daemon.call("DELETE", this.#route);
  }

  /** Ends the sandbox's processes and frees its memory. Its disk and checkpoints stay. */
  async stop(): Promise<void> {
    await this.#post("stop", {});
  }

  /** Runs a stopped or failed sandbox again from its disk, or resumes a paused one. */
  async start(): Promise<void> {
    await this.#post("start", {});
  }

  /** Runs a string with sh -c, or an array of arguments as it is. A command that fails throws nothing. */
  async exec(command: string | readonly string[], options: ExecOptions = {}): Promise<ExecResult> {
    const { env, cwd, user, stdin, timeoutSeconds, detach, onStdout, onStderr, signal, ...rest } = options;
    refuseUnknown(rest);
    const data = stdin === undefined ? undefined : contents(stdin);
    const request = {
      args: typeof command === "string" ? ["sh", "-c", command] : command,
      env: environment(env),
      dir: cwd,
      user,
      stdin: data !== undefined,
      timeout_ms: milliseconds(timeoutSeconds),
      detach,
    };
    const [stdout, stderr] = [new Output(onStdout), new Output(onStderr)];
    const result = await this.#daemon.stream<ExecResult>(`${this.#route}/exec`, request, {
      handlers: { O: stdout.add, E: stderr.add },
      input: data && ((stream) => stream.write(data)),
      signal,
    });
    if (result.warning) process.emitWarning(result.warning, "Kosa8Warning");
    return toExecResult(result, stdout, stderr);
  }

  /** Makes running copies of the memory, processes and disk, all from the same instant. */
  async fork(count = 1, options: { prefix?: string; ttlSeconds?: number } = {}): Promise<Sandbox[]> {
    const { prefix, ttlSeconds, ...rest } = options;
    refuseUnknown(rest);
    if (count === 0) throw invalid("a fork makes at least one copy"); // the API would read 0 as its default
    const request = { count, prefix, ttl_ms: milliseconds(ttlSeconds) };
    const { sandboxes } = await this.#post<{ sandboxes: { name: string }[] }>("fork", request);
    return sandboxes.map(({ name }) => new Sandbox(this.#daemon, name));
  }

  /**
   * Forks a branch for each candidate, runs it there, keeps the best branch and removes the rest. A candidate or
   * scorer that throws spoils only its own branch.
   */
  explore<Value = unknown>(
    candidates: Candidate<Value> | readonly Candidate<Value>[],
    options: ExploreOptions<Value> = {},
  ): Promise<ExploreResult<Value>> {
    return exploring.explore(this.#daemon, `${this.#route}/explore`, Sandbox.#handle, candidates, options);
  }

  /** As explore, but settles once the branches are forked. It takes no function. */
  async startExplore(
    candidates: Candidate | readonly Candidate[],
    options: exploring.StartExploreOptions = {},
  ): Promise<Job> {
    const { id } = await this.#post<{ id: string }>("jobs", exploring.detachedRequest(candidates, options));
    return jobs.job(this.#daemon, id, Sandbox.#handle);
  }

  /** Records the sandbox as it is now. With wait, it returns only once that is on disk. */
  async checkpoint(label?: string, { wait, ...rest }: { wait?: boolean } = {}): Promise<Checkpoint> {
    refuseUnknown(rest);
    return this.#post("checkpoints", { label, wait });
  }

  /** Lists the checkpoints, oldest first. */
  checkpoints(): Promise<Checkpoint[]> {
    return this.#daemon.call("GET", `${this.#route}/checkpoints`);
  }

  /** Goes back to a checkpoint, which may be given by id or label, or else to the latest. */
  rewind(to?: string | Checkpoint): Promise<Checkpoint> {
    return this.#post("rewind", { to: (to as Checkpoint | undefined)?.id ?? to });
  }

  /** Stores the sandbox under a name. The snapshot outlives it. */
  snapshot(name: string): Promise<Snapshot> {
    return this.#post("snapshot", { name });
  }

  /** Lists what has changed in /workspace since the sandbox was created or last synced. */
  async diff({ includeIgnored, ...rest }: { includeIgnored?: boolean } = {}): Promise<Change[]> {
    refuseUnknown(rest);
    return this.#post("diff", { all: includeIgnored });
  }

  /** Returns diff's changes as a patch that git apply takes. */
  async patch(options: { includeIgnored?: boolean; maxBytes?: number } = {}): Promise<Uint8Array> {
    const { includeIgnored, maxBytes, ...rest } = options;
    refuseUnknown(rest);
    return download(this.#daemon, `${this.#route}/patch`, { all: includeIgnored }, maxBytes);
  }

  /** Counts the lines of diff's changes, or of the differences from another sandbox, and gives their digest. */
  compare(options: changes.CompareOptions = {}): Promise<changes.Comparison> {
    return changes.compare(this.#daemon, this.#route, options);
  }

  /**
   * Writes diff's changes to a folder on this machine, all of them or none, and remembers that it has them. A file
   * that changed there too is a conflict, unless merge can join the two.
   */
  apply(folder: string, options: changes.ApplyOptions = {}): Promise<changes.ApplyResult> {
    return changes.apply(this.#daemon, this.name, folder, options);
  }

  /** Brings in the changes and new commits of a folder, by default the one that was copied: all or none. */
  sync(folder?: string, options: changes.SyncOptions = {}): Promise<changes.SyncResult> {
    return changes.sync(this.#daemon, folder === undefined ? [this.name] : [this.name, folder], options);
  }

  /** Opens a port on the host's loopback address, by default any free one, that leads to a guest's port. */
  publish(guest: number, host = 0): Promise<Port> {
    return this.#post("ports", { guest, host });
  }

  async #post<T>(verb: string, body: object): Promise<T> {
    const result = await this.#daemon.call<T & { warning?: string }>("POST", `${this.#route}/${verb}`, body);
    if (result.warning) process.emitWarning(result.warning, "Kosa8Warning");
    return result;
  }
}

/** Describes every sandbox, oldest first. */
export async function listSandboxes(): Promise<SandboxInfo[]> {
  return new Daemon().call("GET", "/v1/sandboxes");
}

/** Describes every snapshot, oldest first. */
export async function listSnapshots(): Promise<Snapshot[]> {
  return new Daemon().call("GET", "/v1/snapshots");
}

/** Deletes a snapshot. Sandboxes that were restored from it are not affected. */
export async function removeSnapshot(name: string): Promise<void> {
  await new Daemon().call("DELETE", snapshotRoute(name));
}

function snapshotRoute(name: string): string {
  return `/v1/snapshots/${segment(name, "invalid_argument")}`;
}
