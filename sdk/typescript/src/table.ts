// Renders outcomes as the command line does.

/** What the table shows of an outcome. */
interface Row {
  index: number;
  name: string;
  label: string;
  variant: string;
  ok: boolean;
  score: number;
  timedOut: boolean;
  durationMs: number;
  error: string | null;
  cause?: string;
  warning?: string;
}

const titleWidth = 80;
const noteWidth = 300;
const scoreColumn = 2;
const superseded = "stopped, since another branch passed first";
// eslint-disable-next-line no-control-regex -- control characters are what it looks for
const escapeSequence = /\x1b\[[ -?]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;
const unsafeCharacter = /(?![\t\n\r]|\u200c|\u200d)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

export function renderTable(outcomes: readonly Row[], winner: string | null): string {
  const scored = outcomes.some((o) => o.score !== Number(o.ok));
  const inOrder = [...outcomes].sort((a, b) => a.index - b.index);
  const rows = [
    ["BRANCH", "RESULT", "SCORE", "TIME", "VARIANT"],
    ...inOrder.map((o) => [
      (o.name === winner ? "*" : " ") + o.name,
      o.cause && o.cause !== verdict(o) ? `${verdict(o)} (${o.cause.replaceAll("_", " ")})` : verdict(o),
      String(Number(o.score.toPrecision(6))),
      `${o.durationMs.toFixed(0)}ms`,
      fit([o.label, o.variant].filter(Boolean).join(": ") || "(function)", titleWidth),
    ]),
  ].map((row) => row.filter((_, column) => scored || column !== scoreColumn));
  const width = (column: number): number => Math.max(...rows.map((row) => row[column]?.length ?? 0)) + 3;
  const line = (row: string[]): string =>
    row.map((cell, column) => (column === row.length - 1 ? `${cell}\n` : cell.padEnd(width(column)))).join("");
  return [...rows.map(line), ...inOrder.map(note)].join("");
}

function note(o: Row): string {
  const [first] = (o.warning || (o.cause && o.error !== o.cause && o.error) || "").split("\n");
  return first ? `!${o.name}: ${fit(first, noteWidth)}\n` : "";
}

function verdict(o: Row): string {
  if (o.ok) return "ok";
  if (o.cause === "canceled" || o.cause === "lost") return o.cause;
  if (o.timedOut) return "timeout";
  return o.error === superseded ? "stopped" : "failed";
}

function fit(raw: string, width: number): string {
  const characters = [...raw.replace(escapeSequence, "").replace(unsafeCharacter, spell).replace(/\s+/g, " ").trim()];
  return (characters.length <= width ? characters : [...characters.slice(0, width - 1), "…"]).join("");
}

function spell(character: string): string {
  const code = character.codePointAt(0) ?? 0;
  return code < 0x80 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`;
}
