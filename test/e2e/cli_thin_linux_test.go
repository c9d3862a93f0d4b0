//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// The other tests of the command line show that a thin kosa8 hands over. These show when it need not, or cannot.
func TestCLIThinAlone(t *testing.T) {
	program, err := os.ReadFile(binary("kosa8"))
	if err != nil {
		t.Fatal(err)
	}
	copied, linked := filepath.Join(t.TempDir(), "kosa8"), filepath.Join(t.TempDir(), "kosa8")
	if err := os.WriteFile(copied, program, 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(binary("kosa8"), linked); err != nil {
		t.Fatal(err)
	}
	outcome := func(program string, args ...string) string {
		r := run(t, exec.Command(program, args...))
		return fmt.Sprint(r.code, " ", r.stdout, r.stderr)
	}
	expectMatch(t, outcome(copied, "version"), `^0 kosa8 `)
	expectMatch(t, outcome(copied, "mcp", "tools"), `^1 kosa8: cannot run .*/kosa8-full: .*beside kosa8\n$`)
	expectMatch(t, outcome(linked, "mcp", "tools"), `^0 TOOL `)
}
