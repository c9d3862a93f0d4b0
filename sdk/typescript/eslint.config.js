// Run from the repository's root with --config, so that it covers the examples too.
import js from "@eslint/js";
import typescript from "typescript-eslint";

const nodeGlobals = ["AbortController", "AbortSignal", "Buffer", "URL", "console", "fetch", "process"];

export default [
  { ignores: ["**/dist/"] },
  js.configs.recommended,
  ...typescript.configs.recommended,
  { languageOptions: { globals: Object.fromEntries(nodeGlobals.map((name) => [name, "readonly"])) } },
];
