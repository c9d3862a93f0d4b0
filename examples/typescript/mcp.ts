// Tries three fixes for a failing test at once, with the calls that an agent would make.
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const test = '. ./price.sh && [ "$(total 3 4)" = 12 ]';
const source = (operator: string): string => `total() { echo $(($1 ${operator} $2)); }\n`;
const fix = (label: string, operator: string): object => ({
  label,
  files: [{ path: "price.sh", content: source(operator) }],
  command: "sh test.sh",
});

const client = new Client({ name: "best-of-three", version: "1.0.0" });
const env = process.env as Record<string, string>; // for KOSA8_HOME
await client.connect(new StdioClientTransport({ command: "kosa8", args: ["mcp", "serve"], env }));
await client.listTools(); // from now on, the client checks results against their schemas

async function call<Result>(name: string, args: Record<string, unknown>): Promise<Result> {
  const result = await client.callTool(
    { name, arguments: args },
    { onprogress: ({ message }) => console.error(message), resetTimeoutOnProgress: true },
  );
  if (result.isError) throw new Error(JSON.stringify(result.content));
  return result.structuredContent as Result;
}

const { name } = await call<{ name: string }>("sandbox_create", {});
try {
  await call("sandbox_write_file", { name, path: "price.sh", content: source("+") });
  await call("sandbox_write_file", { name, path: "test.sh", content: test });
  const before = await call<{ exit_code: number }>("sandbox_exec", { name, command: "sh test.sh" });
  console.log(`before: exit ${before.exit_code}`);

  type Branch = { label: string; files_changed: { path: string }[] };
  const { winner, branches } = await call<{ winner: string | null; branches: Branch[] }>("sandbox_explore", {
    name,
    variants: [fix("subtract", "-"), fix("multiply", "*"), fix("divide", "/")],
  });
  if (!winner) throw new Error("no fix passed");
  console.log(`winner: ${branches[0].label} changed ${branches[0].files_changed[0].path}`);
  const file = await call<{ content: string }>("sandbox_read_file", { name: winner, path: "price.sh" });
  process.stdout.write(file.content);
  await call("sandbox_delete", { name: winner });
} finally {
  await call("sandbox_delete", { name });
  await client.close();
}
