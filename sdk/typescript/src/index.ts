// The daemon is found through KOSA8_HOME, or KOSA8_HOST and KOSA8_TOKEN. A local one is started when it is needed.
export type { ApplyOptions, ApplyResult, CompareOptions, Comparison, FileChange } from "./changes.js";
export type { SyncOptions, SyncResult } from "./changes.js";
export { Kosa8Error, type ErrorCode } from "./errors.js";
export type { Filesystem } from "./filesystem.js";
export type { StartExploreOptions } from "./explore.js";
export { type JobBranch, type JobInfo, type LogOptions, listJobs } from "./job.js";
export type { Candidate, ExploreOptions, ExploreResult, Job, Outcome } from "./sandbox.js";
export { Sandbox, listSandboxes, listSnapshots, removeSnapshot } from "./sandbox.js";
export type {
  Change,
  Checkpoint,
  CreateOptions,
  ExecOptions,
  ExecResult,
  Port,
  SandboxInfo,
  Snapshot,
} from "./types.js";
