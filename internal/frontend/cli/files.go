package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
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
