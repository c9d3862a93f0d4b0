// Jobs: explores and detached commands, which the daemon owns. Branch is always Sandbox, which imports this module.
import { Daemon } from "./daemon.js";
import { refuseUnknown, segment } from "./encode.js";
import { Kosa8Error, invalid } from "./errors.js";
import { type ExploreResult, type Handle, type WireResult, toResult } from "./explore.js";
import { Output, download, toExecResult } from "./output.js";
import type { ExecResult } from "./types.js";

export interface JobBranch {
  index: number;
  name: string;
  label: string;
  state: "waiting" | "running" | "scoring" | "finished";
  /** Once it has finished: ok, failed, timeout, stopped, canceled or lost. */
  verdict?: string;
  lastLine: string;
}

export interface JobInfo {
  id: string;
  kind: "explore" | "command";
  sandbox: string;
  state: "running" | "done" | "canceled" | "lost";
  /** What was lost. */
  error?: string;
  created: string;
  finished?: string;
  branches?: JobBranch[];
}

export interface LogOptions {
  /** Go on until the command ends. */
  follow?: boolean;
  /** Is given output as it arrives. */
  onOutput?: (text: string) => void;
  signal?: AbortSignal;
}

/** A branch's name, label or index. */
type BranchKey = string | number;
/** Aborting a wait does nothing to the job. */
type WaitOptions = { signal?: AbortSignal };

/** An explore or a detached command. It outlives this program, and a stop and start of the daemon. */
export interface Job<Branch> {
  readonly id: string;
  /** Says how far the job has come. */
  info(): Promise<JobInfo>;
  /** Settles once the job has ended. */
  wait(options?: WaitOptions): Promise<JobInfo>;
  /** Waits for an explore, and returns what explore would have. One that was canceled or lost has a warning. */
  result(options?: WaitOptions): Promise<ExploreResult<Branch, unknown>>;
  /** Waits for a detached command, and returns what exec would have. */
  execResult(options?: WaitOptions): Promise<ExecResult>;
  /** Returns the last few MiB of both streams of a command, or of a branch. */
  logs(branch?: BranchKey, options?: LogOptions): Promise<string>;
  /** Returns a branch's changes as a patch that git apply takes. It outlasts the branch. */
  patch(branch?: BranchKey, options?: { maxBytes?: number }): Promise<Uint8Array>;
  /** Kills the job, or one branch, and settles once the outcomes and patches are kept. */
  cancel(branch?: BranchKey): Promise<JobInfo>;
  /** Has a running explore keep a branch, whoever wins. */
  keep(branch: BranchKey): Promise<JobInfo>;
  /** Deletes what is kept of a job that has ended. The sandboxes that it kept stay. */
  remove(): Promise<void>;
}

type WireJob = JobInfo & { result?: WireResult; exit?: ExecResult };

/** Describes every job, oldest first. */
export async function listJobs(): Promise<JobInfo[]> {
  return new Daemon().call("GET", "/v1/jobs");
}

/** @internal */
export function job<Branch>(daemon: Daemon, id: string, handle: Handle<Branch>): Job<Branch> {
  const route = `/v1/jobs/${segment(id, "not_found")}`;
  const wait = async ({ signal, ...rest }: WaitOptions = {}): Promise<WireJob> => {
    refuseUnknown(rest);
    return (signal ? daemon.until(signal) : daemon).call("POST", `${route}/wait`);
  };
  const read = (request: object, stdout: Output, stderr: Output, signal?: AbortSignal): Promise<unknown> =>
    daemon.stream(`${route}/logs`, request, { handlers: { O: stdout.add, E: stderr.add }, signal });
  return {
    id,
    wait,
    info: () => daemon.call("GET", route),
    async result(options) {
      const ended = await wait(options);
      if (!ended.result) throw noResult(ended, "explore");
      if (ended.state !== "done") ended.result.warnings.push(ending(ended));
      return toResult(daemon, handle, ended.result, new Map());
    },
    async execResult(options) {
      const ended = await wait(options);
      if (!ended.exit) throw noResult(ended, "command");
      const [stdout, stderr] = [new Output(undefined), new Output(undefined)];
      await read({}, stdout, stderr);
      return toExecResult({ ...ended.exit, job: ended.id }, stdout, stderr);
    },
    async logs(branch, { follow, onOutput, signal, ...rest } = {}) {
      refuseUnknown(rest);
      const both = new Output(onOutput);
      await read({ ...branchRequest(branch), follow }, both, both, signal);
      return both.finish();
    },
    async patch(branch, { maxBytes, ...rest } = {}) {
      refuseUnknown(rest);
      return download(daemon, `${route}/patch`, branchRequest(branch), maxBytes);
    },
    cancel: async (branch) => daemon.call("POST", `${route}/cancel`, branchRequest(branch)),
    keep: async (branch) => daemon.call("POST", `${route}/keep`, branchRequest(branch)),
    remove: async () => void (await daemon.call("DELETE", route)),
  };
}

function branchRequest(key: BranchKey | undefined): object {
  if (key === "") throw invalid("the branch is empty"); // which the API would read as every branch
  return { branch: key?.toString() };
}

function ending({ id, state, error }: JobInfo): string {
  return `job ${id} was ${state}${error ? `: ${error}` : ""}`;
}

function noResult(ended: JobInfo, kind: JobInfo["kind"]): Kosa8Error {
  if (ended.kind !== kind) return invalid("result is for an explore, and execResult for a command");
  return new Kosa8Error(ended.state === "canceled" ? "canceled" : "unavailable", ending(ended));
}
