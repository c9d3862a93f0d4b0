package cli

import (
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

// manCommand is for packagers.
func (a *app) manCommand() *cobra.Command {
	cmd := command("man DIR", "Write a manual page for each command", nil)
	cmd.Hidden = true
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := os.MkdirAll(args[0], 0o755); err != nil {
			return fileError(err)
		}
		return doc.GenManTree(cmd.Root(), &doc.GenManHeader{Source: "kosa8 " + version.String(), Manual: "kosa8 manual"}, args[0])
	}
	return cmd
}
