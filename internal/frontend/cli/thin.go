//go:build thin

package cli

import (
	"os"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// fullProgram is this program built without the tag. Initialising its packages takes longer than a fork does.
const fullProgram = "kosa8-full"

func (*app) addHeavyCommands(_, _ *cobra.Command) {}

// handOver replaces the process with the full program, unless args name a command that this build has. So that one
// also answers whatever must know every command: help, completion, and a mistyped name.
func handOver(root *cobra.Command, args []string) error {
	if cmd, _, err := root.Find(args); err == nil && !cmd.HasSubCommands() {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	full := filepath.Join(filepath.Dir(self), fullProgram)
	err = syscall.Exec(full, append([]string{os.Args[0]}, args...), os.Environ())
	return fault.New(fault.Unavailable, "cannot run %s: %w; it must be installed beside kosa8", full, err)
}
