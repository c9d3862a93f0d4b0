//go:build vm

package e2e

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The two examples that embed kosa8 need a hypervisor in their own process, so their tests are beside them.
func TestExamplesFindTheOneRightFix(t *testing.T) {
	goClient := filepath.Join(t.TempDir(), "client")
	mustRun(t, command(t, "go", "build", "-o", goClient, filepath.Join(checkout, "examples", "client")))
	for _, example := range []struct {
		name  string
		cmd   func(*testing.T) *exec.Cmd
		shows string // on either stream
	}{
		{"Go", func(t *testing.T) *exec.Cmd { return command(t, goClient) }, " failed "},
		{"Python", func(t *testing.T) *exec.Cmd {
			return sdkCommand(t, "python3", filepath.Join(checkout, "examples", "python", "best_of_three.py"))
		}, "SCORE"},
		{"TypeScript", func(t *testing.T) *exec.Cmd { return sdkCommand(t, "node", "dist/sdk.js") }, "SCORE"},
		{"MCP", func(t *testing.T) *exec.Cmd { return sdkCommand(t, "node", "dist/mcp.js") }, "forked 3 branches"},
	} {
		t.Run(example.name, func(t *testing.T) {
			before := sandboxNames(t, "")
			r := mustRun(t, example.cmd(t))
			if !strings.HasPrefix(r.stdout, "before: exit 1\n") ||
				!strings.Contains(r.stdout+r.stderr, example.shows) ||
				!strings.HasSuffix(r.stdout, "winner: multiply changed price.sh\ntotal() { echo $(($1 * $2)); }\n") {
				t.Errorf("unexpected output:\n%s%s", r.stdout, r.stderr)
			}
			if after := sandboxNames(t, ""); !slices.Equal(after, before) {
				t.Errorf("the sandboxes were %v, and are now %v", before, after)
			}
			t.Log("\n" + r.stdout)
		})
	}
}
