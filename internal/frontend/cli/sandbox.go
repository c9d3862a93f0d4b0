package cli

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const maxCallsAtOnce = 16

func (a *app) sandboxCommand() *cobra.Command {
	return group("sandbox", "Create sandboxes, run commands in them, and manage them",
		a.createCommand(), a.execCommand(), a.runCommand(), a.logsCommand(), a.killCommand(),
		a.listCommand(), a.copyCommand(), a.portCommand(), a.removeCommand(),
		a.onSandbox("ps NAME", "List a sandbox's containers", a.listContainers),
		a.onSandbox("inspect NAME", "Describe a sandbox, with its memory use and refused traffic", a.inspect),
		a.onSandbox("rename NAME NEW", "Change a sandbox's name", a.rename),
		a.stateCommand("pause", "paused", "Stop sandboxes' CPUs, and keep their memory", (*client.Sandbox).Pause),
		a.stateCommand("resume", "resumed", "Let paused sandboxes run again", (*client.Sandbox).Resume),
		a.stateCommand("stop", "stopped", "End sandboxes' processes, and keep their disks", (*client.Sandbox).Stop),
		a.stateCommand("start", "started", "Run stopped or failed sandboxes again from their disks",
			(*client.Sandbox).Start),
	)
}

func (a *app) stateCommand(verb, done, short string,
	change func(*client.Sandbox, context.Context) error) *cobra.Command {
	run := func(ctx context.Context, c *client.Client, names []string) error {
		changed, err := a.forEach(names, done, func(name string) error { return change(c.Sandbox(name), ctx) })
		if err != nil || !a.json {
			return err
		}
		infos := make([]client.Info, len(changed))
		for i, name := range changed {
			if infos[i], err = c.Sandbox(name).Info(ctx); err != nil {
				return err
			}
		}
		return a.printJSON(infos)
	}
	return completing(a.remote(verb+" NAME...", short, run), sandboxNames)
}

func (a *app) removeCommand() *cobra.Command {
	var force bool
	remove := func(c *client.Client, ctx context.Context, name string) error {
		err := c.Sandbox(name).Remove(ctx)
		if force && fault.CodeOf(err) == fault.NotFound {
			return errSkipped
		}
		return err
	}
	cmd := a.removal("rm NAME...", "Remove sandboxes in any state, with their disks and checkpoints", remove)
	cmd.Flags().BoolVarP(&force, "force", "f", false, "ignore a name that no sandbox has")
	return completing(cmd, sandboxNames)
}

// removal makes a command that removes each of its arguments.
func (a *app) removal(use, short string, remove func(*client.Client, context.Context, string) error) *cobra.Command {
	return a.remote(use, short, func(ctx context.Context, c *client.Client, names []string) error {
		removed, err := a.forEach(names, "removed", func(name string) error { return remove(c, ctx, name) })
		if err != nil {
			return err
		}
		return a.print(map[string][]string{"removed": list(removed)}, "")
	})
}

var errSkipped = errors.New("skipped")

// forEach acts on every name, whatever becomes of the others. Without --json it prints those that succeeded.
func (a *app) forEach(names []string, done string, act func(name string) error) (succeeded []string, _ error) {
	failures := make([]error, len(names))
	var calls errgroup.Group
	calls.SetLimit(maxCallsAtOnce)
	for i, name := range names {
		if slices.Index(names, name) < i {
			failures[i] = errSkipped
			continue
		}
		calls.Go(func() error {
			failures[i] = act(name)
			return nil
		})
	}
	_ = calls.Wait() // the errors are in failures

	var errs []error
	for i, err := range failures {
		repeats := func(earlier error) bool { return earlier.Error() == err.Error() }
		if err == nil {
			succeeded = append(succeeded, names[i])
		} else if !errors.Is(err, errSkipped) && !slices.ContainsFunc(errs, repeats) {
			errs = append(errs, err)
		}
	}
	if !a.json {
		errs = append(errs, a.print(nil, lines(done+" %s", succeeded)))
	}
	return succeeded, errors.Join(errs...)
}

func (a *app) rename(ctx context.Context, s *client.Sandbox, args []string) error {
	text := line("renamed %s to %s", s.Name(), args[0])
	if err := s.Rename(ctx, args[0]); err != nil {
		return err
	}
	return a.printInfo(ctx, s, text)
}

// printInfo prints text and a sandbox's published ports, or with --json its description.
func (a *app) printInfo(ctx context.Context, s *client.Sandbox, text string) error {
	info, err := s.Info(ctx)
	if err != nil {
		return err
	}
	return a.print(info, text+lines("  %s", mapped(info.Ports, portText)))
}

func (a *app) pruneCommand() *cobra.Command {
	var options client.PruneOptions
	run := func(ctx context.Context, c *client.Client, _ []string) error {
		result, err := c.Prune(ctx, options)
		if err != nil {
			return err
		}
		text := lines("removed sandbox %s", result.Sandboxes) + lines("removed image %s", result.Images)
		return a.print(result, text+line("freed %s", size(result.FreedBytes)))
	}
	cmd := a.remote("prune", "Remove unused images, templates and stored data", run)
	cmd.Flags().BoolVarP(&options.All, "all", "a", false,
		"also remove stopped and failed sandboxes, with their disks and checkpoints")
	return cmd
}
