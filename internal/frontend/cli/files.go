package cli

import (
	"context"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

func (a *app) copyCommand() *cobra.Command {
	cmd := a.remote("cp SRC DST", "Copy a file or folder to or from a sandbox", a.copy)
	cmd.Long = `Copy a file or folder to or from a sandbox, with its modes, links and times.

One side is NAME:PATH, where a relative PATH is under /workspace. Write a host path that
holds a colon as ./PATH. As with docker cp, a source that ends in /. stands for its
contents. A .git folder is never copied to the host, which would run its hooks.`
	cmd.Example = `  kosa8 sandbox cp fix.patch web:/tmp/
  kosa8 sandbox cp web:dist ./dist`
	cmd.ValidArgsFunction = completePath
	return cmd
}

func (a *app) copy(ctx context.Context, c *client.Client, args []string) (err error) {
	from, source := splitPath(args[0])
	to, destination := splitPath(args[1])
	var skipped []string
	switch {
	case source == "" || destination == "":
		return usagef("a path is empty")
	case (from == "") == (to == ""):
		return usagef("exactly one of SRC and DST must be NAME:PATH")
	case from == "":
		err = c.Sandbox(to).CopyIn(ctx, source, destination)
	default:
		skipped, err = c.Sandbox(from).CopyOut(ctx, source, destination)
	}
	if err != nil {
		return err
	}
	for _, name := range skipped {
		a.warn("left out " + termtext.Name(name) + ": .git folders and special files are not copied to the host")
	}
	return a.print(map[string]any{"source": args[0], "destination": args[1], "skipped": list(skipped)}, "")
}

// splitPath returns no sandbox for a host path. Paths stay as typed, since a final "/" or "/." has a meaning.
func splitPath(text string) (sandbox, path string) {
	sandbox, path, found := strings.Cut(text, ":")
	switch {
	case !found || sandbox == "" || sandbox[0] == '.' || strings.Contains(sandbox, "/"):
		return "", text
	case path == "":
		return sandbox, "/workspace"
	}
	return sandbox, path
}

const allHelp = "include the files that git ignores"

func (a *app) diffCommand() *cobra.Command {
	var options client.DiffOptions
	var patch bool
	run := func(ctx context.Context, s *client.Sandbox, _ []string) error {
		if patch {
			return a.printPatch(ctx, s, options)
		}
		changes, err := s.Diff(ctx, options)
		if err != nil {
			return err
		}
		return a.printChanges(changes)
	}
	cmd := a.onSandbox("diff NAME", "List what a sandbox changed in the folder that was copied in", run)
	cmd.Flags().BoolVar(&patch, "patch", false, "print a patch that git apply takes")
	cmd.Flags().BoolVar(&options.All, "all", false, allHelp)
	return cmd
}

// printPatch is exact for a file or a pipe, and escaped for a terminal.
func (a *app) printPatch(ctx context.Context, s *client.Sandbox, options client.DiffOptions) error {
	if _, isTerminal := terminalOf(a.Stdout); !isTerminal && !a.json {
		return s.Patch(ctx, options, a.Stdout)
	}
	var patch boundedText
	if err := s.Patch(ctx, options, &patch); err != nil {
		return err
	}
	if a.json && !utf8.ValidString(patch.text.String()) {
		return fault.New(fault.Invalid, "the patch is not UTF-8, which JSON needs; leave out --json")
	}
	// Block would drop an escape sequence, and whoever reviews a patch should see that it is there.
	shown := termtext.Block(strings.ReplaceAll(patch.text.String(), "\x1b", `\x1b`))
	return a.print(map[string]string{"patch": patch.text.String()}, shown)
}

type boundedText struct{ text strings.Builder }

func (b *boundedText) Write(p []byte) (int, error) {
	const limit = 64 << 20
	if b.text.Len()+len(p) > limit {
		return 0, fault.New(fault.Exhausted, "the patch is over %s; send it to a file, without --json", size(limit))
	}
	return b.text.Write(p)
}

func (a *app) applyCommand() *cobra.Command {
	var options client.ApplyOptions
	run := func(ctx context.Context, s *client.Sandbox, args []string) error {
		if args[0] == "" {
			return usagef("DIR is empty")
		}
		changes, err := s.Apply(ctx, args[0], options)
		if err != nil {
			return err
		}
		if options.DryRun {
			a.notice("dry run: nothing was written")
		}
		return a.printChanges(changes)
	}
	cmd := a.onSandbox("apply NAME DIR", "Write a sandbox's changes to a folder on this machine", run)
	cmd.Long = `Write the changes that 'kosa8 diff' lists to a folder on this machine: all of them or none.
If one of those files has also changed here, the conflicts are named and nothing is written.`
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "check and list the changes, but write nothing")
	cmd.Flags().BoolVar(&options.All, "all", false, allHelp)
	return completing(cmd, sandboxNames, nil)
}

func (a *app) printChanges(changes []client.Change) error {
	var text strings.Builder
	for _, change := range changes {
		text.WriteString(line("%-8s  %s", change.Change, termtext.Name(change.Path)))
	}
	return a.print(list(changes), text.String())
}
