package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

type applyCommand struct {
	*app
	request client.ApplyRequest
	report  bool
}

func (a *app) applyCommand() *cobra.Command {
	c := &applyCommand{app: a}
	cmd := a.onSandbox("apply NAME DIR", "Write a sandbox's changes to a folder on this machine", c.run)
	cmd.Long = `Write the changes that 'kosa8 diff' lists to a folder on this machine: all of them or none.
kosa8 remembers what the folder has had, so the next apply brings the next change, or an undo.
If one of those files has also changed here, the conflicts are named and nothing is written.

Paths after -- are as in git, from the top of DIR. The status is 1 if markers were written.`
	cmd.Example = `  kosa8 apply try1 . && kosa8 apply try2 . --merge
  kosa8 apply web . --expect "$(kosa8 diff web --digest)" -- src
  kosa8 apply web . --branch fix-login`
	flags := cmd.Flags()
	flags.BoolVar(&c.request.DryRun, "dry-run", false, "check and list the changes, but write nothing")
	flags.BoolVar(&c.request.All, "all", false, allHelp)
	flags.BoolVar(&c.request.Merge, "merge", false, "merge text files that both sides changed, unless lines clash")
	flags.BoolVar(&c.request.Markers, "markers", false, "merge, and write clashing lines between conflict markers")
	valueFlag(flags, &c.request.Expect, "expect", "", "write nothing unless the changes still have `DIGEST`", parseText)
	valueFlag(flags, &c.request.Branch, "branch", "",
		"leave the files alone, and put the sandbox's commits and the rest on a new `BRANCH`", parseText)
	valueFlag(flags, &c.request.Message, "message", "m", "with --branch, commit that rest with `TEXT`", parseText)
	flags.BoolVar(
		&c.report,
		"report",
		false,
		"with --json, print the whole result, and leave it to that to tell of markers",
	)
	return withPaths(completing(cmd, sandboxNames, nil), 2, &c.request.Paths)
}

func (c *applyCommand) run(ctx context.Context, s *client.Sandbox, args []string) error {
	if args[0] == "" {
		return usagef("DIR is empty")
	}
	result, err := s.ApplyWith(ctx, args[0], c.request)
	if err != nil {
		return err
	}
	var value any = result.Changes
	text := c.changeList(result.Changes)
	if result.Branch != "" {
		text += line(
			"branch %s is at %.12s, with %s",
			result.Branch,
			result.Commit,
			counted(result.Commits, "new commit"),
		)
	}
	if c.report || result.Branch != "" {
		value = result
	}
	if err := c.print(value, text); err != nil {
		return err
	}
	if len(result.Merged) > 0 {
		c.notice("merged with this folder's own changes: %s", workspace.Names(result.Merged))
	}
	if c.request.DryRun {
		c.notice("dry run: nothing was written")
	}
	c.warn(result.Warnings...)
	if len(result.Clashed) > 0 && !c.report {
		c.notice("lines clash in %s: settle what is between the conflict markers", workspace.Names(result.Clashed))
		return exitStatus(statusFailure)
	}
	return nil
}
