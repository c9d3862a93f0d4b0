package cli

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const allHelp = "include the files that git ignores"

type diffCommand struct {
	*app
	options             client.CompareOptions
	patch, stat, digest bool
}

func (a *app) diffCommand() *cobra.Command {
	d := &diffCommand{app: a}
	cmd := a.remote("diff NAME [OTHER]", "List what a sandbox changed in the folder that was copied in", d.run)
	cmd.Long = `List what a sandbox has changed in the folder that was copied in, since the copy or the
last sync. With two sandboxes, list what turns the first one's files into the other's.

Paths after -- are as in git, from the top of that folder. A terminal is also shown the
digest for 'kosa8 apply --expect', and gets colour unless NO_COLOR is set.`
	cmd.Example = `  kosa8 diff web --patch -- src ':!*.lock'
  kosa8 diff try1 try2 --stat`
	cmd.Flags().BoolVar(&d.patch, "patch", false, "print a patch that git apply takes")
	cmd.Flags().BoolVar(&d.stat, "stat", false, "count the lines that were added and removed")
	cmd.Flags().BoolVar(&d.digest, "digest", false,
		"print the changes' digest; with --patch or --stat it goes to standard error")
	cmd.Flags().BoolVar(&d.options.All, "all", false, allHelp)
	return withPaths(completing(cmd, sandboxNames, sandboxNames), 1, &d.options.Paths)
}

// withPaths gives a command paths after --. Its required arguments may come after that too.
func withPaths(cmd *cobra.Command, required int, paths *[]string) *cobra.Command {
	own, run := &cobra.Command{Use: cmd.Use}, cmd.RunE
	split := func(args []string) ([]string, []string) {
		at := len(args)
		if dash := cmd.ArgsLenAtDash(); dash >= 0 {
			at = min(max(dash, required), at)
		}
		return args[:at], args[at:]
	}
	cmd.Use += " [flags] [-- PATH...]"
	cmd.Args = func(_ *cobra.Command, args []string) error {
		args, _ = split(args)
		return checkArgs(own, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		args, *paths = split(args)
		return run(cmd, args)
	}
	return cmd
}

func (d *diffCommand) run(ctx context.Context, c *client.Client, args []string) error {
	s := c.Sandbox(args[len(args)-1])
	if len(args) > 1 {
		if d.options.From = args[0]; args[0] == "" {
			return usagef("NAME is empty")
		}
	}
	if d.options.From != "" && d.digest {
		return usagef("a digest is of one sandbox's changes")
	}
	_, onTerminal := terminalOf(d.Stdout)
	onTerminal = onTerminal && !d.json
	// A bare list needs no contents, which for ignored files could be a great deal.
	if !d.patch && !d.stat && !d.digest && len(args) == 1 && len(d.options.Paths) == 0 &&
		(!onTerminal || d.options.All) {
		changes, err := s.Diff(ctx, client.DiffOptions{All: d.options.All})
		if err != nil {
			return err
		}
		return d.print(list(changes), d.changeList(changes))
	}
	var patch boundedText
	if d.patch {
		// It is exact for a file or a pipe, and escaped for a terminal.
		if d.options.Patch = &patch; !onTerminal && !d.json {
			d.options.Patch = d.Stdout
		}
	}
	found, err := s.Compare(ctx, d.options)
	if err == nil {
		err = d.show(found, patch.text.String())
	}
	asked := d.digest && (d.patch || d.stat) && !d.json
	if err == nil && (asked || onTerminal && !d.digest && len(args) == 1 && len(found.Files) > 0) {
		d.notice("digest: %s", found.Digest)
	}
	return err
}

func (a *app) checkPatchText(patch string) error {
	if a.json && !utf8.ValidString(patch) {
		return fault.New(fault.Invalid, "the patch is not UTF-8, which JSON needs; leave out --json")
	}
	return nil
}

func (d *diffCommand) show(found client.Comparison, patch string) error {
	if err := d.checkPatchText(patch); err != nil {
		return err
	}
	whole := struct {
		client.Comparison
		Patch *string `json:"patch,omitempty"`
	}{Comparison: found}
	var text string
	if d.patch {
		whole.Patch, text = &patch, d.colouredPatch(patch)
	}
	switch {
	case d.stat:
		return d.print(whole, text+d.statTable(found))
	case d.patch && !d.digest:
		return d.print(map[string]string{"patch": patch}, text)
	case d.patch:
		return d.print(whole, text)
	case d.digest:
		return d.print(whole, line("%s", found.Digest))
	}
	changes := found.Changes()
	return d.print(changes, d.changeList(changes))
}

func (a *app) changeList(changes []client.Change) string {
	paint, colours := a.painter(), map[string]colour{"added": green, "deleted": red, "modified": yellow}
	var text strings.Builder
	for _, c := range changes {
		kind := termtext.Line(fmt.Sprintf("%-8s", c.Change))
		text.WriteString(paint(colours[c.Change], kind) + line("  %s", termtext.Name(c.Path)))
	}
	return text.String()
}

func (a *app) statTable(found client.Comparison) string {
	if len(found.Files) == 0 {
		return ""
	}
	paint, width := a.painter(), len(fmt.Sprint("+", max(found.LinesAdded, found.LinesRemoved, 10)))
	counts := func(added, removed int) string {
		return paint(green, fmt.Sprintf("%*s", width, fmt.Sprint("+", added))) + " " +
			paint(red, fmt.Sprintf("%*s", width, fmt.Sprint("-", removed)))
	}
	var text strings.Builder
	for _, f := range found.Files {
		shown := counts(f.LinesAdded, f.LinesRemoved)
		if f.Binary {
			shown = fmt.Sprintf("%*s", 2*width+1, "binary")
		}
		text.WriteString(shown + line("  %s", termtext.Name(f.Path)))
	}
	return text.String() + counts(
		found.LinesAdded,
		found.LinesRemoved,
	) + line(
		"  in %s",
		counted(len(found.Files), "file"),
	)
}

func (a *app) colouredPatch(patch string) string {
	paint, inHunk := a.painter(), false
	var text strings.Builder
	// Block would drop an escape sequence, and whoever reviews a patch should see that it is there.
	for row := range strings.Lines(termtext.Block(strings.ReplaceAll(patch, "\x1b", `\x1b`))) {
		inHunk = row[0] == '@' || inHunk && !strings.HasPrefix(row, "diff --git ")
		shade := bold
		if inHunk {
			shade = map[byte]colour{'@': cyan, '+': green, '-': red}[row[0]]
		}
		text.WriteString(paint(shade, strings.TrimSuffix(row, "\n")) + "\n")
	}
	return text.String()
}

type boundedText struct{ text strings.Builder }

func (b *boundedText) Write(p []byte) (int, error) {
	const limit = 64 << 20
	if b.text.Len()+len(p) > limit {
		return 0, fault.New(fault.Exhausted, "the patch is over %s; send it to a file, without --json", size(limit))
	}
	return b.text.Write(p)
}
