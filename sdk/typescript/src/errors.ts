export type ErrorCode =
  | "invalid_argument"
  | "not_found"
  | "already_exists"
  | "wrong_state"
  | "conflict"
  | "unauthorized"
  | "forbidden"
  | "resource_exhausted"
  | "corrupt"
  | "incompatible"
  | "unavailable"
  | "guest_failed"
  | "timeout"
  | "canceled"
  | "internal";

/** A failure of kosa8, with the code that every front end gives it. A command that fails is not one. */
export class Kosa8Error extends Error {
  override readonly name = "Kosa8Error";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: { cause?: unknown },
  ) {
    super(message, options);
  }
}

/** @internal */
export function invalid(message: string): Kosa8Error {
  return new Kosa8Error("invalid_argument", message);
}

/** @internal */
export function parseError(body: string, otherwise: string): Kosa8Error {
  try {
    const { code, message } = (JSON.parse(body) as { error: { code: ErrorCode; message: string } }).error;
    if (typeof code === "string") return new Kosa8Error(code, message);
  } catch {
    // It is not kosa8's JSON.
  }
  return new Kosa8Error("unavailable", otherwise);
}

/** @internal */
export function systemCode(error: unknown): string | undefined {
  return (error as { code?: string }).code;
}

/** @internal Classifies a failure to read one of the caller's files. */
export function hostError(error: unknown): Kosa8Error {
  if (error instanceof Kosa8Error) return error;
  const codes: Record<string, ErrorCode> = { ENOENT: "not_found", EACCES: "forbidden", EPERM: "forbidden" };
  return new Kosa8Error(codes[systemCode(error) ?? ""] ?? "invalid_argument", (error as Error).message, {
    cause: error,
  });
}

/** @internal */
export function lost(cause?: Error): Kosa8Error {
  const message = `the connection to the daemon was lost: ${cause?.message ?? "it hung up"}`;
  return new Kosa8Error("unavailable", message, { cause });
}
