//go:build !thin

package cli

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/frontend/top"
)

func (a *app) topCommand() *cobra.Command {
	cmd := command("top", "Watch the tree of sandboxes and branches", func(ctx context.Context, _ []string) error {
		starter, err := client.New(client.Options{Notice: func(text string) { a.warn(text) }})
		if err != nil {
			return err
		}
		sample, err := top.Take(ctx, starter)
		if err != nil {
			return err
		}
		_, shown := terminalOf(a.Stdout)
		if _, typed := terminalOf(a.Stdin); a.json || !shown || !typed || os.Getenv("TERM") == "dumb" {
			return a.print(sample, sample.String())
		}
		// A daemon that its user stops meanwhile must stay stopped.
		watcher, err := client.New(client.Options{NoStart: true})
		if err != nil {
			return err
		}
		return top.Run(ctx, watcher, sample, a.Stdin, a.Stdout)
	})
	cmd.Long = `Show the tree of sandboxes and branches, each with its label, state, time, CPU, private and
shared memory, and last line of output. Off a terminal it prints the table once.

The arrows pick a row. Then l shows its log, d its diff, c cancels its branch or command,
and k keeps its branch whoever wins. q goes back, and quits.`
	return cmd
}
