//go:build vm && linux

package sandbox

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// processesWith counts this process's children that have a name.
func processesWith(t *testing.T, name string) (count int) {
	for _, list := range get(filepath.Glob("/proc/self/task/*/children"))(t) {
		children, _ := os.ReadFile(list) // a thread or a child may end meanwhile
		for _, pid := range strings.Fields(string(children)) {
			if command, _ := os.ReadFile("/proc/" + pid + "/cmdline"); strings.HasPrefix(string(command), name) {
				count++
			}
		}
	}
	return count
}

// The second arrangement is the Mac's.
func TestVMArm64SandboxesForkRewindAndExplore(t *testing.T) {
	for _, strategy := range []cow.Strategy{cow.Spaces, cow.Workers} {
		t.Run(string(strategy), func(t *testing.T) {
			t.Setenv("KOSA8_MEMORY", string(strategy))
			ctx, m := t.Context(), openManager(t, t.TempDir())
			parent := get(m.Create(ctx, "parent", testConfig(Config{})))(t)
			startCounter(t, parent)
			expect(t, parent, "uname -m; nproc; echo parent >file; count 10", "aarch64\n2\n10")

			child := fork(t, parent, 1)[0]
			expect(t, child, "cat file; echo child >file; sync; count 1", "parent\n11")
			grandchild := fork(t, child, 1)[0]
			if count := processesWith(t, "kosa8-"+string(strategy)); count < 3 {
				t.Errorf("three machines run in %d processes of that kind", count)
			}
			must(t, child.Remove(ctx))
			expect(t, grandchild, "cat file; count 1", "child\n12")
			must(t, grandchild.Remove(ctx))

			get(parent.Checkpoint(ctx, CheckpointOptions{}))(t)
			expect(t, parent, "cat file; echo later >file; count 5", "parent\n15")
			get(parent.Rewind(ctx, ""))(t)

			result, _ := runExplore(t, parent, commands("count 1; false", "count 2; echo winner >>file"),
				ExploreOptions{})
			expect(t, wantWinner(t, result, 2).Sandbox, "cat file; count 0", "parent\nwinner\n12")
			expect(t, parent, "cat file; count 0", "parent\n10")
		})
	}
}
