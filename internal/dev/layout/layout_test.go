// Package layout holds only tests, which check the module's imports and its public names. It holds no locks.
package layout

import (
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const root = "../../.."

func TestImports(t *testing.T) {
	patterns := sourceFolders(t)
	for _, platform := range []string{"linux/amd64", "linux/arm64", "darwin/arm64"} {
		t.Run(platform, func(t *testing.T) {
			g := load(t, platform, "vm", patterns)
			thin := load(t, platform, "thin", []string{"./cmd/kosa8"})
			if !slices.Contains(g[module+"sandbox"], module+"vmm") || len(g[module+"vmm"]) == 0 {
				t.Fatalf("the imports of sandbox and vmm are missing from a graph of %d packages", len(g))
			}
			for _, problem := range g.upwardImports() {
				t.Error(problem)
			}
			for _, chain := range g.heavyImports(module + "vmm") {
				t.Errorf("vmm must stay light: %s", chain)
			}
			for _, part := range daemonOnly {
				if g.reaches(module+"client", part) {
					t.Errorf("client links %s, which only a daemon needs", short(part))
				}
				if thin.reaches(module+"cmd/kosa8", part) {
					t.Errorf("the thin command line links %s, which only a daemon needs", short(part))
				}
				if !g.reaches(module+"sandbox", part) {
					t.Errorf("not even sandbox links %s, so the check of client proves nothing", short(part))
				}
			}
			const kubernetes = "k8s.io/client-go/rest"
			if g.reaches(module+"cmd/kosa8", kubernetes) || !g.reaches(module+"cmd/kosa8-cluster", kubernetes) {
				t.Error("kosa8-cluster, and it alone, must link the Kubernetes client")
			}
			if len(g.heavyImports(module+"internal/frontend/cli")) == 0 {
				t.Error("even the command line passes for light")
			}
		})
	}
}

// A row that outlives its folder would silently place whatever next takes the name.
func TestRowsNameFolders(t *testing.T) {
	for _, row := range rows {
		for _, name := range row.packages {
			if _, err := os.Stat(filepath.Join(root, name)); err != nil {
				t.Errorf("row %q: %v", row.name, err)
			}
		}
	}
}

func TestBrokenLayoutsAreReported(t *testing.T) {
	g := graph{
		module + "vmm": {
			module + "devices",
			module + "sandbox/internal/hostmem",
			"golang.org/x/sys/unix",
		},
		module + "devices":                {module + "cow", module + "internal/network"},
		module + "internal/network":       {"gvisor.dev/gvisor/pkg/tcpip"},
		module + "sandbox":                {module + "vmm", module + "internal/api/wire"},
		module + "internal/imagestranger": nil,
		"golang.org/x/sys/unix":           {"golang.org/x/system"},
	}
	want := []string{
		"internal/imagestranger is in no row; add it to one",
		"sandbox (sandboxes) imports internal/api/wire (front ends), from a row above its own",
		"vmm (machines) imports sandbox/internal/hostmem (sandboxes), from a row above its own",
	}
	if got := g.upwardImports(); !slices.Equal(got, want) {
		t.Errorf("upward imports are %q, want %q", got, want)
	}
	want = []string{
		"vmm > devices > internal/network > gvisor.dev/gvisor/pkg/tcpip",
		"vmm > golang.org/x/sys/unix > golang.org/x/system",
	}
	if got := g.heavyImports(module + "vmm"); !slices.Equal(got, want) {
		t.Errorf("heavy imports are %q, want %q", got, want)
	}
}

// sourceFolders returns a pattern for each top folder with Go code. It also looks at every source file, because go
// test would otherwise reuse a cached result: it does not see what go list reads.
func sourceFolders(t *testing.T) (patterns []string) {
	t.Helper()
	err := fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case entry.IsDir() && (name == "build" || name == "dist" || name[0] == '.' || entry.Name() == "node_modules"):
			return fs.SkipDir
		case strings.HasSuffix(name, ".go"):
			top, _, _ := strings.Cut(name, "/")
			patterns = append(patterns, "./"+top+"/...")
		case name != "go.mod":
			return nil
		}
		_, err = os.Stat(filepath.Join(root, name))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return slices.Compact(patterns)
}

// load leaves out what only tests import, since a part's tests may boot a whole machine.
func load(t *testing.T, platform, tag string, patterns []string) graph {
	t.Helper()
	goos, goarch, _ := strings.Cut(platform, "/")
	const format = `{{if not .Standard}}{{.ImportPath}} {{join .Imports " "}}{{end}}`
	list := exec.CommandContext(
		t.Context(),
		"go",
		append([]string{"list", "-deps", "-tags", tag, "-f", format}, patterns...)...)
	var stderr bytes.Buffer
	list.Dir, list.Stderr = root, &stderr
	list.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+goos, "GOARCH="+goarch)
	output, err := list.Output()
	if err != nil {
		t.Fatalf("go list: %v\n%s", err, &stderr)
	}
	g := graph{}
	for line := range strings.Lines(string(output)) {
		if fields := strings.Fields(line); len(fields) > 0 {
			// A package is listed after all that it imports, so what is unknown here is standard.
			g[fields[0]] = slices.DeleteFunc(fields[1:], func(imported string) bool {
				_, known := g[imported]
				return !known
			})
		}
	}
	return g
}
