package layout

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
)

const module = "github.com/kosa8-vmm/kosa8/"

// rows go from the top down, and no package imports from a row above its own. A name also covers the folders in it.
var rows = []struct {
	name     string
	packages []string
}{
	{"programs", []string{
		"cmd", "bench", "examples", "test", "internal/dev/layout", "internal/dev/vmtest/checkkvm",
		"internal/dev/testcluster",
	}},
	{"front ends", []string{"client", "internal/frontend", "internal/api/wire"}},
	{"sandboxes", []string{"sandbox"}},
	{"machines", []string{"vmm"}},
	{"parts", []string{
		"kvm", "hvf", "devices", "snapshot", "guest", "internal/machine", "internal/guest", "internal/storage",
		"internal/api/local", "internal/network", "internal/workspace", "internal/setup", "internal/dev",
	}},
	{
		"copy-on-write",
		[]string{"cow", "internal/machine/filemem", "internal/machine/hugepage", "internal/machine/space"},
	},
	{"utilities", []string{"internal/base", "internal/api/types", "internal/api/delegate"}},
}

// light is all that vmm may bring into a program, besides the standard library and our own packages. It lists what is
// allowed, so that a second command-line, MCP, OCI or network library is caught as well as today's.
var light = []string{
	"github.com/ebitengine/purego",
	"github.com/klauspost/compress",
	"github.com/pierrec/lz4",
	"github.com/u-root/u-root",
	"github.com/u-root/uio",
	"github.com/bobuhiro11/gokvm",
	"github.com/mikelolasagasti/xz",
	"golang.org/x/exp",
	"golang.org/x/sys",
}

// daemonOnly is the hypervisor, the network stack and the image converter. Every back end imports hv.
var daemonOnly = []string{
	module + "vmm", module + "internal/machine/hv", module + "cow", module + "devices", module + "internal/guest",
	module + "internal/network", "gvisor.dev/gvisor/pkg/tcpip",
	module + "internal/storage/image", module + "internal/storage/erofs", module + "internal/storage/ext4",
}

// A graph maps each package outside the standard library to those of them that it imports.
type graph map[string][]string

// rowOf finds the row that names a package of ours, or else the nearest folder above it.
func rowOf(pkg string) (int, bool) {
	for name := strings.TrimPrefix(pkg, module); name != "."; name = path.Dir(name) {
		for i, row := range rows {
			if slices.Contains(row.packages, name) {
				return i, true
			}
		}
	}
	return 0, false
}

func (g graph) upwardImports() (problems []string) {
	for _, pkg := range slices.Sorted(maps.Keys(g)) {
		if !strings.HasPrefix(pkg, module) {
			continue
		}
		own, placed := rowOf(pkg)
		if !placed {
			problems = append(problems, fmt.Sprintf("%s is in no row; add it to one", short(pkg)))
			continue
		}
		for _, imported := range g[pkg] {
			if other, placed := rowOf(imported); placed && other < own {
				problems = append(problems, fmt.Sprintf("%s (%s) imports %s (%s), from a row above its own",
					short(pkg), rows[own].name, short(imported), rows[other].name))
			}
		}
	}
	return problems
}

// heavyImports returns each chain of imports from root to a package that is not light.
func (g graph) heavyImports(root string) (chains []string) {
	seen := map[string]bool{}
	var visit func(pkg, chain string)
	visit = func(pkg, chain string) {
		if seen[pkg] {
			return
		}
		seen[pkg] = true
		isIn := func(name string) bool { return strings.HasPrefix(pkg+"/", name+"/") }
		if !strings.HasPrefix(pkg, module) && !slices.ContainsFunc(light, isIn) {
			chains = append(chains, chain)
			return
		}
		for _, imported := range g[pkg] {
			visit(imported, chain+" > "+short(imported))
		}
	}
	visit(root, short(root))
	return chains
}

func short(pkg string) string { return strings.TrimPrefix(pkg, module) }

// reaches reports whether linking root also links target.
func (g graph) reaches(root, target string) bool {
	seen := map[string]bool{}
	var visit func(pkg string) bool
	visit = func(pkg string) bool {
		visited := seen[pkg]
		seen[pkg] = true
		return pkg == target || !visited && slices.ContainsFunc(g[pkg], visit)
	}
	return visit(root)
}
