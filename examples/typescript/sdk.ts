// Tries three fixes for a failing test at once.
import { type Candidate, type ExecResult, Sandbox } from "kosa8";

const test = '. ./price.sh && [ "$(total 3 4)" = 12 ]';
const source = (operator: string): string => `total() { echo $(($1 ${operator} $2)); }\n`;

const fix = (label: string, operator: string): Candidate<ExecResult> => ({
  label,
  fn: async (branch) => {
    await branch.filesystem.write("price.sh", source(operator));
    return branch.exec("sh test.sh", { timeoutSeconds: 60 });
  },
});

await using sb = await Sandbox.create();
await sb.filesystem.write("price.sh", source("+"));
await sb.filesystem.write("test.sh", test);
console.log(`before: exit ${(await sb.exec("sh test.sh")).exitCode}`);

const result = await sb.explore([fix("subtract", "-"), fix("multiply", "*"), fix("divide", "/")], {
  // A function is ok when it returns, so the test's result has to come into the score.
  scoreFn: (branch, outcome) => (outcome.value?.ok ? 1 : 0),
});
process.stdout.write(result.table());
await using winner = result.winner;
if (!winner) throw new Error("no fix passed");
const [best] = result.outcomes;
console.log(`winner: ${best.label} changed ${best.filesChanged[0].path}`);
process.stdout.write(await winner.filesystem.read("price.sh"));
