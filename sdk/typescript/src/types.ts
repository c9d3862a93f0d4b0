export interface CreateOptions {
  name?: string;
  /** A registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE. The default is the built-in image. */
  image?: string;
  cpus?: number;
  memoryBytes?: number;
  diskBytes?: number;
  env?: Record<string, string>;
  /** A folder whose contents become /workspace. */
  copy?: string;
  /** Patterns, as in .gitignore, for what stays out of the copy and of every sync. */
  exclude?: readonly string[];
  egress?: "any" | "deny";
  egressAllow?: readonly string[];
  /** Loopback ports that the guest may reach at host.kosa8.internal. */
  hostPorts?: readonly number[];
  /** The guest's ports to publish, each by default on any free one. */
  ports?: readonly (number | Port)[];
  /** The names of the secrets that it may use. */
  secrets?: readonly string[];
  /** x86-64-v2, -v3 or -v4, so that its snapshots run on other generations of CPU. */
  cpuBaseline?: string;
  /** Starts the image's dockerd, and waits until it answers. */
  docker?: boolean;
  ttlSeconds?: number;
  signal?: AbortSignal;
}

export interface ExecOptions {
  env?: Record<string, string>;
  cwd?: string;
  user?: string;
  stdin?: string | Uint8Array;
  timeoutSeconds?: number;
  /** Return once the command has started. Sandbox.job(result.job) has the rest. */
  detach?: boolean;
  /** Is given output as it arrives. If it throws, the command is killed. */
  onStdout?: (text: string) => void;
  onStderr?: (text: string) => void;
  /** Kills the command. */
  signal?: AbortSignal;
}

export interface ExecResult {
  /** The command's status, or as in a shell 124 (timed out), 126 or 127 (not started), or 128 plus a signal. */
  exitCode: number;
  ok: boolean;
  stdout: string;
  stderr: string;
  /** Whether stdout or stderr is only the last 8 MiB of its stream. */
  truncated: boolean;
  timedOut: boolean;
  durationMs: number;
  /** That the main container ended or was restarted, or that memory or the host's disk ran out. */
  warning?: string;
  /** The traffic that the sandbox's egress rules stopped meanwhile. */
  refused?: string;
  /** The id of a detached command's job. */
  job?: string;
}

/** Leads from a TCP port on the loopback address of the daemon's host to one in the guest. */
export interface Port {
  host: number;
  guest: number;
}

export interface SandboxInfo {
  name: string;
  state: "running" | "paused" | "stopped" | "failed";
  /** Why it failed. */
  reason?: string;
  /** The name of the sandbox that it was forked from, while that exists. */
  parent: string;
  /** Of the candidate that it was forked for. */
  label?: string;
  image: string;
  cpus: number;
  memoryBytes: number;
  diskBytes: number;
  ports: Port[];
  /** In RFC 3339 form, as all times are. */
  created: string;
}

export interface Change {
  path: string;
  change: "added" | "modified" | "deleted";
  /** Whether git ignores it. Only an Outcome says. */
  ignored?: boolean;
}

export interface Checkpoint {
  id: string;
  label: string;
  created: string;
  /** Whether it is on disk yet, and so survives a crash. */
  durable: boolean;
  /** Whether a promotion took it. Those are counted apart, and never displace yours. */
  automatic?: boolean;
  /** The id of the older checkpoint that made way for this new one. */
  displaced?: string;
}

export interface Snapshot {
  name: string;
  image: string;
  created: string;
  sizeBytes: number;
}
