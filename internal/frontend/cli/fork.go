package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

func (a *app) forkCommand() *cobra.Command {
	var options client.ForkOptions
	run := func(ctx context.Context, s *client.Sandbox, _ []string) error {
		result, err := s.Fork(ctx, options)
		if err != nil {
			return err
		}
		a.warn(result.Warning)
		text := line("forked %s into %s in %.0fms",
			result.Parent, countSandboxes(len(result.Sandboxes)), result.DurationMS)
		for _, child := range result.Sandboxes {
			cells := append([]string{child.Name, child.IP}, mapped(child.Ports, portText)...)
			text += "  " + strings.Join(mapped(cells, termtext.Line), "\t") + "\n"
		}
		return a.print(result, text)
	}
	cmd := a.onSandbox("fork NAME", "Copy a running sandbox: memory, processes and disk", run)
	cmd.Long = `Make running copies of a sandbox, all from the same instant, with its memory, processes
and disk. The parent runs on, and nothing that one side writes reaches another.`
	cmd.Example = "  kosa8 fork web -n 2 --prefix try"
	valueFlag(cmd.Flags(), &options.Count, "count", "n", "make `N` copies, up to 256 (default 1)", parseCount)
	valueFlag(cmd.Flags(), &options.Prefix, "prefix", "",
		"name the copies `P`1, P2, ... (default NAME-fork-)", parseText)
	valueFlag(cmd.Flags(), &options.TTL, "ttl", "",
		"remove the copies after `DURATION` (default: with the parent's TTL)", parseDuration)
	return cmd
}
