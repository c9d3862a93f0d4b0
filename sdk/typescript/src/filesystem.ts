import type { Daemon } from "./daemon.js";
import { contents, refuseUnknown } from "./encode.js";
import { download } from "./output.js";

/** The files of a sandbox's main container. A relative path is under /workspace. */
export interface Filesystem {
  /** Replaces a file in one step, and creates its parent folders. The mode is the old one, or else 0o644. */
  write(path: string, data: string | Uint8Array, options?: { mode?: number }): Promise<void>;
  /** Reads a file as UTF-8 text. Invalid bytes become U+FFFD. */
  read(path: string, options?: { maxBytes?: number }): Promise<string>;
  /** Reads a file. One that is longer than maxBytes, by default 256 MiB, fails with resource_exhausted. */
  readBytes(path: string, options?: { maxBytes?: number }): Promise<Uint8Array>;
}

/** @internal */
export function filesystem(daemon: Daemon, route: string): Filesystem {
  async function readBytes(path: string, { maxBytes, ...rest }: { maxBytes?: number } = {}): Promise<Buffer> {
    refuseUnknown(rest);
    return download(daemon, `${route}/read`, { path }, maxBytes);
  }
  return {
    async write(path, data, { mode, ...rest } = {}) {
      refuseUnknown(rest);
      const bytes = contents(data);
      await daemon.stream(`${route}/write`, { path, mode }, { input: (stream) => stream.write(bytes) });
    },
    read: async (path, options) => (await readBytes(path, options)).toString(),
    readBytes,
  };
}
