package layout

import (
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// These match the part of a statement that names sibling modules. Imports for types alone count too.
var (
	pythonImport = regexp.MustCompile(
		`from (?:\.|kosa8) import (\([^)]*\)|.*)|(?:from \.|(?:from|import) kosa8\.)(\w+)`,
	)
	typescriptImport = regexp.MustCompile(`["']\./(\w+)\.js["']`)
)

func TestSDKsHaveNoImportCycles(t *testing.T) {
	for pattern, imports := range map[string]*regexp.Regexp{
		"sdk/python/src/kosa8/*.py": pythonImport,
		"sdk/typescript/src/*.ts":   typescriptImport,
	} {
		g := loadSDK(t, os.DirFS(root), pattern, imports)
		if !slices.Contains(g["sandbox"], "daemon") && !slices.Contains(g["_sandbox"], "_daemon") {
			t.Errorf("%s: imports are missing from %v", pattern, g)
		}
		if cycle := g.cycle(); cycle != nil {
			t.Errorf("%s: import cycle: %s", pattern, strings.Join(cycle, " > "))
		}
	}
}

func TestSDKImportCyclesAreReported(t *testing.T) {
	files := fstest.MapFS{
		"a.py": {Data: []byte("from . import (\n    d,\n    b,\n)\n")},
		"b.py": {Data: []byte("if TYPE_CHECKING:\n    from .c import C\n")},
		"c.py": {Data: []byte("import kosa8.a\n")},
		"a.ts": {Data: []byte("import {\n  b,\n} from \"./b.js\";\n")},
		"b.ts": {Data: []byte(`import type { C } from "./c.js";`)},
		"c.ts": {Data: []byte(`export type A = import("./a.js").A;`)},
	}
	for pattern, imports := range map[string]*regexp.Regexp{"*.py": pythonImport, "*.ts": typescriptImport} {
		if got := loadSDK(t, files, pattern, imports).cycle(); !slices.Equal(got, []string{"a", "b", "c", "a"}) {
			t.Errorf("%s: the cycle is %q", pattern, got)
		}
	}
}

func loadSDK(t *testing.T, files fs.FS, pattern string, imports *regexp.Regexp) graph {
	t.Helper()
	names, err := fs.Glob(files, pattern)
	if err != nil {
		t.Fatal(err)
	}
	g := graph{}
	for _, name := range names {
		text, err := fs.ReadFile(files, name)
		if err != nil {
			t.Fatal(err)
		}
		importer := strings.TrimSuffix(path.Base(name), path.Ext(name))
		for _, match := range imports.FindAllStringSubmatch(string(text), -1) {
			g[importer] = append(
				g[importer],
				regexp.MustCompile(`\w+`).FindAllString(strings.Join(match[1:], " "), -1)...)
		}
	}
	return g
}

// cycle returns a chain of imports that ends where it began, if there is one.
func (g graph) cycle() []string {
	var visit func(chain []string, next string) []string
	visit = func(chain []string, next string) []string {
		if start := slices.Index(chain, next); start >= 0 {
			return append(chain[start:], next)
		}
		for _, imported := range g[next] {
			if found := visit(append(chain, next), imported); found != nil {
				return found
			}
		}
		return nil
	}
	for _, start := range slices.Sorted(maps.Keys(g)) {
		if found := visit(nil, start); found != nil {
			return found
		}
	}
	return nil
}
