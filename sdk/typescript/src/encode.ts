// Turns arguments into the daemon's JSON, and back. The daemon checks their values.
import { type ErrorCode, Kosa8Error, invalid } from "./errors.js";

export function encode(body: object): Buffer {
  return Buffer.from(
    JSON.stringify(body, (key, value: unknown) => {
      // JSON would drop these or make them null, which the daemon reads as unset.
      const isOdd = typeof value === "number" ? !Number.isFinite(value) : /function|bigint|symbol/.test(typeof value);
      if (isOdd) throw invalid(`${key} cannot be ${typeof value === "number" ? value : `a ${typeof value}`}`);
      if (typeof value === "string" && /\p{Cs}/u.test(value)) throw invalid(`${key} is not valid Unicode`);
      return value;
    }),
  );
}

/** Parses the daemon's JSON, with its keys in camel case. */
export function decode<T>(json: string): T {
  const camel = (key: string): string => key.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
  return JSON.parse(json, (_, value: unknown) =>
    value !== null && typeof value === "object" && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).map(([key, field]) => [camel(key), field]))
      : value,
  ) as T;
}

/** Refuses what is left of an options object, since a misspelt limit must not pass for none. */
export function refuseUnknown(rest: object): void {
  const [key] = Object.keys(rest);
  if (key !== undefined) throw invalid(`there is no option named ${JSON.stringify(key)}`);
}

/** Escapes a name for a URL. One that is only dots and slashes would mean something else there, however escaped. */
export function segment(name: string, ifBlank: ErrorCode): string {
  if (typeof name !== "string") throw invalid("a name must be a string");
  if (/^[./]*$/.test(name)) throw new Kosa8Error(ifBlank, `nothing can be named ${JSON.stringify(name)}`);
  return encodeURIComponent(wellFormed(name));
}

export function wellFormed(text: string): string {
  return Buffer.from(text).toString();
}

export function milliseconds(seconds: number | undefined): number | undefined {
  if (seconds === undefined) return undefined;
  if (typeof seconds !== "number") throw invalid(`${JSON.stringify(seconds)} is not a number of seconds`);
  return seconds * 1000;
}

export function environment(env: Record<string, string> | undefined): string[] | undefined {
  if (env === undefined) return undefined;
  if (typeof env !== "object" || env === null || Array.isArray(env)) throw invalid("env must map names to values");
  return Object.entries(env).map(([key, value]) => {
    if (key.includes("=") || typeof value !== "string") {
      throw invalid(`the variable ${JSON.stringify(key)} needs a name without = and a string as its value`);
    }
    return `${key}=${value}`;
  });
}

export function texts(name: string, items: readonly string[] = []): readonly string[] {
  if (Array.isArray(items) && items.every((item) => typeof item === "string")) return items;
  throw invalid(`${name} must be an array of strings`);
}

export function contents(data: string | Uint8Array): Uint8Array {
  if (typeof data === "string") return Buffer.from(data);
  if (data instanceof Uint8Array) return data;
  throw invalid("the data must be a string or a Uint8Array");
}
