// Candidates, outcomes, and the client's half of an explore: running functions when the daemon asks.
// Branch is always Sandbox, which imports this module.
import { setMaxListeners } from "node:events";
import { inspect } from "node:util";

import type { Daemon } from "./daemon.js";
import { decode, encode, environment, milliseconds, refuseUnknown, wellFormed } from "./encode.js";
import { invalid } from "./errors.js";
import type { Stream } from "./stream.js";
import { renderTable } from "./table.js";
import type { Change, ExecResult } from "./types.js";

type Body<Branch, Value> = (branch: Branch, signal: AbortSignal) => Value | Promise<Value>;

export type Candidate<Branch, Value> =
  | string
  | Body<Branch, Value>
  | { label?: string; command: string; env?: Record<string, string>; timeoutSeconds?: number }
  | { label?: string; fn: Body<Branch, Value>; timeoutSeconds?: number };

export type Candidates<Branch, Value> = Candidate<Branch, Value> | readonly Candidate<Branch, Value>[];

export interface ExploreOptions<Branch, Value> {
  /** Is called for each branch that ran. Without a scorer, ok scores 1 and the rest 0. */
  scoreFn?: (branch: Branch, outcome: Outcome<Branch, Value>, signal: AbortSignal) => number | Promise<number>;
  /** Runs in each branch that is ok. The last line that it prints is the score. */
  scoreCommand?: string;
  /** How many branches run or are scored at once. The default is 4, and 0 means all. */
  maxConcurrency?: number;
  /** For each body, and again for each scorer. The default is 120. */
  timeoutSeconds?: number;
  /** For commands and scoreCommand. Like cwd, it does not reach a function's own calls of exec. */
  env?: Record<string, string>;
  cwd?: string;
  /** Stop the other branches once one is ok and scores above 0. */
  firstSuccess?: boolean;
  /** Let only a branch win that is ok and has no cause. */
  requireOk?: boolean;
  /** As requireOk, and let a score of 0 or less win too. */
  anyScore?: boolean;
  keepAll?: boolean;
  /** Checkpoint the parent, and put the winner in its place. */
  promote?: boolean;
  /** Remove the branches that are kept after this long. */
  ttlSeconds?: number;
  /** Stops the explore, and removes every branch. */
  signal?: AbortSignal;
}

export interface Outcome<Branch, Value> {
  /** The candidate's place, from 1. */
  index: number;
  name: string;
  label: string;
  /** The command; empty for a function. */
  variant: string;
  /** Whether the body completed and, if it was a command, exited with 0. */
  ok: boolean;
  score: number;
  exitCode: number | null;
  timedOut: boolean;
  durationMs: number;
  stdoutTail: string;
  stderrTail: string;
  /** Up to 200 of the files changed since the fork, with those that git ignores last. */
  filesChanged: Change[];
  filesTruncated: boolean;
  /** By the branch itself, in the copied folder. Null if that cannot be told. */
  linesAdded?: number | null;
  linesRemoved?: number | null;
  /** What a function returned. */
  value: Value | undefined;
  /** Why the body or the scorer failed, other than by an exit code. */
  error: string | null;
  /** Such as not_started, canceled, lost, crashed, out_of_memory, scorer_failed or exec_failed. */
  cause?: string;
  /** Why the branch may be worse than ok and score say. */
  warning?: string;
  /** Of a function or scorer that threw. */
  traceback?: string;
  /** The branch, if it was kept. */
  sandbox: Branch | null;
}

export interface ExploreResult<Branch, Value> {
  /** Best first: by score, and then by speed. */
  outcomes: Outcome<Branch, Value>[];
  /**
   * An independent sandbox, which the caller removes. It is null if no branch could win. After a promotion it is the
   * parent, which `await using` on this handle leaves alone.
   */
  winner: Branch | null;
  promoted: boolean;
  /** The id of the checkpoint that undoes the promotion. */
  checkpoint?: string;
  /** The id of the job that has every branch's output and patch. */
  job?: string;
  forkMs: number;
  warnings: string[];
  /** Renders the outcomes in the candidates' order, with the winner starred. It is safe for a terminal. */
  table(): string;
  /** Returns data that JSON.stringify takes. A sandbox becomes its name, and a value that JSON cannot hold, text. */
  toPlain(): Record<string, unknown>;
}

/** What a detached explore takes: all that needs no caller. */
export type StartExploreOptions = Omit<ExploreOptions<never, never>, "scoreFn" | "signal">;

/** @internal */
export type Handle<Branch> = (daemon: Daemon, name: string, borrowed?: boolean) => Branch;

type WireOutcome = Omit<Outcome<unknown, unknown>, "sandbox"> & { kept: boolean };
/** @internal */
export type WireResult = Omit<ExploreResult<unknown, unknown>, "outcomes" | "winner" | "table" | "toPlain"> & {
  winner: string | null;
  branches: WireOutcome[];
};
type Callback = { id: unknown; index: number; branch: string } & (
  | { kind: "candidate" }
  | { kind: "score"; outcome: WireOutcome }
);

const longestError = 4000;

/** @internal */
export async function explore<Branch, Value>(
  daemon: Daemon,
  route: string,
  handle: Handle<Branch>,
  given: Candidates<Branch, Value>,
  { scoreFn, signal, ...options }: ExploreOptions<Branch, Value>,
): Promise<ExploreResult<Branch, Value>> {
  if (scoreFn !== undefined && typeof scoreFn !== "function") throw invalid("scoreFn must be a function");
  const candidates = listed(given);
  const request = { ...optionsRequest(options), candidates: candidates.map(candidateRequest), score_callback: !!scoreFn };
  const values = new Map<number, Value>(); // by index; they never leave this process, so they can be anything
  const running = new Map<unknown, AbortController>(); // by callback id

  async function answer(callback: Callback, signal: AbortSignal): Promise<object> {
    const branch = handle(daemon.until(signal), callback.branch);
    if (callback.kind === "score") {
      const score: unknown = await scoreFn?.(branch, toOutcome(daemon, handle, callback.outcome, values), signal);
      if (typeof score !== "boolean" && !Number.isFinite(score)) throw new Error(`${score} is not a finite number`);
      return { score: Number(score) };
    }
    const { fn } = candidates[callback.index - 1] as Extract<Candidate<Branch, Value>, { fn: unknown }>;
    const value = await fn(branch, signal);
    values.set(callback.index, value);
    const { ok, exitCode } = (value ?? {}) as Partial<ExecResult>;
    return ok === false && Number.isSafeInteger(exitCode) ? { exit_code: exitCode } : {};
  }

  function start(payload: Buffer, stream: Stream): void {
    const callback = decode<Callback>(payload.toString());
    const controller = new AbortController();
    setMaxListeners(0, controller.signal);
    running.set(callback.id, controller);
    void answer(callback, controller.signal)
      .catch((error: unknown) => ({
        error: wellFormed(describe(error).slice(0, longestError)),
        traceback: error instanceof Error ? wellFormed(`${error.stack}\n`.slice(0, longestError)) : undefined,
      }))
      .then((reply) => {
        running.delete(callback.id);
        stream.send("Y", encode({ id: callback.id, ...reply }));
      });
  }

  const abandon = (payload: Buffer): void => running.get(decode<Callback>(payload.toString()).id)?.abort();

  try {
    const result = await daemon.stream<WireResult>(route, request, { handlers: { C: start, N: abandon }, signal });
    return toResult(daemon, handle, result, values);
  } finally {
    for (const controller of running.values()) controller.abort();
  }
}

/** @internal */
export function detachedRequest<Branch>(given: Candidates<Branch, unknown>, options: StartExploreOptions): object {
  return { ...optionsRequest(options), candidates: listed(given).map(candidateRequest) };
}

/** Takes one or many. A bare function is labelled with its name. */
function listed<Branch, Value>(given: Candidates<Branch, Value>): Exclude<Candidate<Branch, Value>, Body<Branch, Value>>[] {
  const all = (Array.isArray(given) ? given : [given]) as Candidate<Branch, Value>[];
  return all.map((each) => (typeof each === "function" ? { label: each.name.slice(0, 60), fn: each } : each));
}

function toOutcome<Branch, Value>(
  daemon: Daemon,
  handle: Handle<Branch>,
  { kept, ...o }: WireOutcome,
  values: Map<number, Value>,
  parent?: string | null,
): Outcome<Branch, Value> {
  return {
    ...o,
    value: o.ok ? values.get(o.index) : undefined,
    error: o.error || null,
    sandbox: kept ? handle(daemon, o.name, o.name === parent) : null,
  };
}

/** @internal */
export function toResult<Branch, Value>(
  daemon: Daemon,
  handle: Handle<Branch>,
  { branches, winner, promoted, checkpoint, job, forkMs, warnings }: WireResult,
  values: Map<number, Value>,
): ExploreResult<Branch, Value> {
  const outcomes = branches.map((o) => toOutcome(daemon, handle, o, values, promoted ? winner : null));
  const facts = { promoted, ...(checkpoint ? { checkpoint } : {}), ...(job ? { job } : {}), forkMs, warnings };
  return {
    outcomes,
    winner: winner ? handle(daemon, winner, promoted) : null,
    ...facts,
    table: () => renderTable(outcomes, winner),
    toPlain: () => ({
      outcomes: outcomes.map((o) => ({ ...o, value: plain(o.value), sandbox: o.sandbox && o.name })),
      winner,
      ...facts,
    }),
  };
}

function plain(value: unknown): unknown {
  try {
    return JSON.parse(JSON.stringify(value ?? null));
  } catch {
    return inspect(value);
  }
}

function optionsRequest(options: StartExploreOptions): object {
  const { scoreCommand, maxConcurrency = 4, timeoutSeconds, env, cwd, ...others } = options;
  const { firstSuccess, requireOk, anyScore, keepAll, promote, ttlSeconds, ...rest } = others;
  refuseUnknown(rest);
  return {
    score_command: scoreCommand,
    max_concurrency: maxConcurrency,
    timeout_ms: milliseconds(timeoutSeconds),
    env: environment(env),
    dir: cwd,
    first_success: firstSuccess,
    require_ok: requireOk,
    any_score: anyScore,
    keep_all: keepAll,
    promote,
    ttl_ms: milliseconds(ttlSeconds),
  };
}

function candidateRequest<Branch>(candidate: Exclude<Candidate<Branch, unknown>, Body<Branch, unknown>>): object {
  if (typeof candidate === "string") return { command: candidate };
  if (typeof candidate !== "object" || !candidate) throw invalid("a candidate is a command or a function, or has command or fn");
  if ("fn" in candidate) {
    const { label, fn, timeoutSeconds, ...rest } = candidate;
    refuseUnknown(rest);
    if (typeof fn !== "function") throw invalid("a candidate's fn must be a function");
    return { label, callback: true, timeout_ms: milliseconds(timeoutSeconds) };
  }
  const { label, command, env, timeoutSeconds, ...rest } = candidate;
  refuseUnknown(rest);
  return { label, command, env: environment(env), timeout_ms: milliseconds(timeoutSeconds) };
}

/** Is never empty, which would read as success. */
function describe(error: unknown): string {
  return (error instanceof Error && String(error)) || inspect(error);
}
