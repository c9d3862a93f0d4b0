// Compares, applies and syncs. The kosa8 command does the part that reads or writes this machine's files.
import type { Daemon } from "./daemon.js";
import { refuseUnknown, texts } from "./encode.js";
import { invalid } from "./errors.js";
import { collect } from "./output.js";
import type { Change } from "./types.js";

export interface CompareOptions {
  /** Only these, as after git's --, from the top of the copied folder. */
  paths?: readonly string[];
  /** Another sandbox, whose files are the old side. */
  from?: { readonly name: string };
  includeIgnored?: boolean;
  /** Also return a patch that git apply takes, from the same reading. */
  patch?: boolean;
  maxBytes?: number;
}

export interface FileChange {
  path: string;
  change: Change["change"];
  linesAdded: number;
  linesRemoved: number;
  /** Or over 8 MiB. Its lines are not counted. */
  binary: boolean;
}

export interface Comparison {
  files: FileChange[];
  linesAdded: number;
  linesRemoved: number;
  /** Of exactly these changes, for apply's expect. */
  digest: string;
  patch?: Uint8Array;
}

export interface ApplyOptions {
  /** Only these, as after git's --, from the top of the copied folder. */
  paths?: readonly string[];
  includeIgnored?: boolean;
  dryRun?: boolean;
  /** A Comparison's digest, which the changes must still have. */
  expect?: string;
  /** Merge text files that both sides changed, unless lines clash. */
  merge?: boolean;
  /** Merge, and write clashing lines between conflict markers. */
  markers?: boolean;
  /** Write no file, but put the sandbox's commits and the rest on this new git branch. */
  branch?: string;
  /** For the commit of that rest. */
  message?: string;
}

export interface ApplyResult {
  changes: Change[];
  /** The changed files that join both sides. */
  merged: string[];
  /** The merged files that hold conflict markers. */
  clashed: string[];
  /** The new branch's newest commit. */
  commit?: string;
  /** How many of the branch's commits are new to the repository. */
  commits?: number;
  warnings: string[];
}

export interface SyncOptions {
  /** Adds to the patterns of create, for this sync and every later one. */
  exclude?: readonly string[];
}

export interface SyncResult {
  changes: Change[];
  /** The host's commit, if the sandbox's HEAD moved to it. */
  commit?: string;
  warnings: string[];
}

/** @internal */
export async function compare(daemon: Daemon, route: string, options: CompareOptions): Promise<Comparison> {
  const { paths, from, includeIgnored, patch, maxBytes, ...rest } = options;
  refuseUnknown(rest);
  if (from !== undefined && !from?.name) throw invalid("from must be a sandbox");
  const request = { all: includeIgnored, paths: texts("paths", paths), from: from?.name, patch };
  const { result, output } = await collect<Comparison>(daemon, `${route}/compare`, request, maxBytes);
  return patch ? { ...result, patch: output } : result;
}

/** @internal */
export async function apply(daemon: Daemon, name: string, folder: string, options: ApplyOptions): Promise<ApplyResult> {
  const { paths, includeIgnored, dryRun, expect, merge, markers, branch, message, ...rest } = options;
  refuseUnknown(rest);
  const flags = Object.entries({ all: includeIgnored, "dry-run": dryRun, expect, merge, markers, branch, message })
    .filter(([, value]) => value !== undefined)
    .map(([flag, value]) => `--${flag}=${value}`);
  return run(daemon, ["apply", "--report", ...flags, "--", name, folder, ...texts("paths", paths)]);
}

/** @internal */
export async function sync(daemon: Daemon, args: readonly string[], options: SyncOptions): Promise<SyncResult> {
  const { exclude, ...rest } = options;
  refuseUnknown(rest);
  return run(daemon, ["sync", ...texts("exclude", exclude).map((pattern) => `--exclude=${pattern}`), "--", ...args]);
}

async function run<T extends { warnings: string[] }>(daemon: Daemon, args: string[]): Promise<T> {
  if (args.some((arg) => typeof arg !== "string")) throw invalid("a folder must be a string");
  const result = await daemon.command<T>(args);
  for (const warning of result.warnings) process.emitWarning(warning, "Kosa8Warning");
  return result;
}
