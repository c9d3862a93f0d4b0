package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const completionTimeout = 2 * time.Second

func (a *app) completionCommand() *cobra.Command {
	cmd := command("completion SHELL", "Print a completion script for bash, zsh or fish", nil)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var script strings.Builder
		switch args[0] {
		case "bash":
			err = cmd.Root().GenBashCompletionV2(&script, true)
		case "zsh":
			err = cmd.Root().GenZshCompletion(&script)
		case "fish":
			err = cmd.Root().GenFishCompletion(&script, true)
		default:
			err = usagef("unknown shell %q; give bash, zsh or fish", args[0])
		}
		if err != nil {
			return err
		}
		return a.print(map[string]string{"shell": args[0], "script": script.String()}, script.String())
	}
	cmd.Example = `  source <(kosa8 completion bash)
  kosa8 completion zsh > "${fpath[1]}/_kosa8"
  kosa8 completion fish > ~/.config/fish/completions/kosa8.fish`
	cmd.ValidArgsFunction = cobra.FixedCompletions([]string{"bash", "zsh", "fish"}, cobra.ShellCompDirectiveNoFileComp)
	return cmd
}

// A lister asks the daemon what a word may be, given the arguments before it. An error only means no suggestions.
type lister func(ctx context.Context, c *client.Client, args []string) []string

// completing gives each argument a lister, or nil for a file name. The last serves a repeated argument.
func completing(cmd *cobra.Command, listers ...lister) *cobra.Command {
	cmd.ValidArgsFunction = func(c *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		at := len(args)
		if strings.HasSuffix(cmd.Use, "...") {
			at = min(at, len(listers)-1)
		}
		if at >= len(listers) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		} else if listers[at] == nil {
			return nil, cobra.ShellCompDirectiveDefault
		}
		return completeWith(listers[at])(c, args, prefix)
	}
	return cmd
}

// completeWith never starts a daemon: pressing Tab must not resume every saved sandbox.
func completeWith(list lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		c, err := client.New(client.Options{NoStart: true})
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		return slices.DeleteFunc(list(ctx, c, args), func(word string) bool {
			return word == "" || !strings.HasPrefix(word, prefix) || slices.Contains(args, word) ||
				word != termtext.Line(word)
		}), cobra.ShellCompDirectiveNoFileComp
	}
}

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	_ = cmd.RegisterFlagCompletionFunc(name, complete) // fails only for a flag that does not exist
}

// completePath offers NAME: for a word that could start one, and otherwise files.
func completePath(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
	names, _ := completeWith(sandboxNames)(cmd, nil, prefix)
	if len(names) == 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	return mapped(names, func(name string) string { return name + ":" }), cobra.ShellCompDirectiveNoSpace
}

func sandboxNames(ctx context.Context, c *client.Client, _ []string) []string {
	infos, _ := c.List(ctx)
	return mapped(infos, func(info client.Info) string { return info.Name })
}

func snapshotNames(ctx context.Context, c *client.Client, _ []string) []string {
	snapshots, _ := c.Snapshots(ctx)
	return mapped(snapshots, func(snapshot client.Snapshot) string { return snapshot.Name })
}

func imageNames(ctx context.Context, c *client.Client, _ []string) (refs []string) {
	images, _ := c.Images(ctx)
	for _, image := range images {
		refs = append(refs, image.Refs...)
	}
	return refs
}

// containerIDs come from the guest, so only plain words reach the shell.
func containerIDs(ctx context.Context, c *client.Client, args []string) []string {
	containers, _ := c.Sandbox(args[0]).Containers(ctx)
	ids := mapped(containers, func(container client.Container) string { return container.ID })
	return slices.DeleteFunc(ids, func(id string) bool {
		return strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789-") != ""
	})
}

func checkpointNames(ctx context.Context, c *client.Client, args []string) (names []string) {
	if len(args) == 0 {
		return nil
	}
	checkpoints, _ := c.Sandbox(args[0]).Checkpoints(ctx)
	for _, checkpoint := range checkpoints {
		names = append(names, checkpoint.ID, checkpoint.Label)
	}
	return names
}
