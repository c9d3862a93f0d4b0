package cli

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

type syncCommand struct {
	*app
	options client.SyncOptions
	watch   bool
}

func (a *app) syncCommand() *cobra.Command {
	c := &syncCommand{app: a}
	cmd := a.onSandbox("sync NAME [DIR]", "Bring a folder's changes and new commits into a running sandbox", c.run)
	cmd.Long = `Bring a folder's additions, edits, deletions, modes and new commits into a running sandbox.
DIR is by default the folder that was copied in. What git ignores stays as it is on both sides.
If a file has changed on both sides, the conflicts are named and nothing is written.`
	cmd.Example = `  kosa8 sync web
  kosa8 sync web --watch`
	cmd.Flags().BoolVar(&c.watch, "watch", false, "go on syncing until interrupted")
	excludeFlag(cmd, &c.options.Exclude, "keep `PATTERN` out of this sync and every later one")
	return completing(cmd, sandboxNames, nil)
}

func excludeFlag(cmd *cobra.Command, patterns *[]string, usage string) {
	listFlag(cmd.Flags(), patterns, "exclude", "", usage+", as in .gitignore", func(text string) (string, error) {
		return text, folder.CheckExclude([]string{text})
	})
}

func (c *syncCommand) run(ctx context.Context, s *client.Sandbox, args []string) error {
	var dir string
	if len(args) > 0 {
		if dir = args[0]; dir == "" {
			return usagef("DIR is empty")
		}
	}
	if c.watch {
		return c.keepUp(ctx, s, dir)
	}
	result, err := s.Sync(ctx, dir, c.options)
	if err != nil {
		return err
	}
	return c.show(result)
}

func (c *syncCommand) show(result client.SyncResult) error {
	text := c.changeList(result.Changes)
	if result.Commit != "" {
		text += line("HEAD is now at %.12s", result.Commit)
	}
	defer c.warn(result.Warnings...)
	return c.print(result, text)
}

// keepUp asks again and again. Unlike a watch on files, that also notices a commit, a rewind and a promotion.
func (c *syncCommand) keepUp(ctx context.Context, s *client.Sandbox, dir string) error {
	const shortestRest, longestRest, restPerWork = 250 * time.Millisecond, 2 * time.Second, 4
	var said []string // is not said again while it lasts
	for first := true; ; first = false {
		start := time.Now()
		result, err := s.Sync(ctx, dir, c.options)
		warnings := result.Warnings
		switch code := fault.CodeOf(err); {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // Ctrl-C is how a watch ends
		case code == fault.Conflict || code == fault.WrongState: // the user can end either
			warnings = []string{err.Error()}
		case err != nil:
			return err
		}
		result.Warnings = slices.DeleteFunc(
			slices.Clone(warnings),
			func(w string) bool { return slices.Contains(said, w) },
		)
		if said = warnings; err != nil || len(result.Changes) == 0 && result.Commit == "" {
			c.warn(result.Warnings...)
		} else if err := c.show(result); err != nil {
			return err
		}
		if first {
			c.notice("watching; Ctrl-C ends it")
		}
		select {
		case <-ctx.Done():
		case <-time.After(min(max(restPerWork*time.Since(start), shortestRest), longestRest)):
		}
	}
}

// packCommand is for the Python and TypeScript SDKs. Each line of standard error is JSON: a warning, or the failure.
func (a *app) packCommand() *cobra.Command {
	var config client.Config
	cmd := command(
		"pack DIR",
		"Write the tar archive that --copy sends",
		func(ctx context.Context, args []string) error {
			say := json.NewEncoder(a.Stderr).Encode
			config.CopyWarning = func(warning string) { _ = say(map[string]string{"warning": warning}) }
			if err := folder.Pack(ctx, a.Stdout, args[0], config); err != nil {
				_ = say(wire.Fail(err)) // the status says it too
				return exitStatus(statusFailure)
			}
			return nil
		},
	)
	cmd.Hidden = true
	excludeFlag(cmd, &config.Exclude, "leave `PATTERN` out")
	return cmd
}
