package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
)

// outputLines is how much of each branch's output is shown when there is no winner.
const outputLines = 15

type exploreCommand struct {
	*app
	options                        client.ExploreOptions
	variants, variantFiles, labels []string
	env                            environment
	logDir                         string
	detach                         bool
	cluster                        cluster.Options
}

func (a *app) exploreCommand() *cobra.Command {
	c := &exploreCommand{app: a, options: client.ExploreOptions{MaxConcurrency: wire.AllAtOnce}}
	cmd := a.remote("explore NAME", "Try each variant in its own fork, and keep the winner", c.run)
	cmd.Long = `Fork a sandbox once for each variant, all from the same instant, and run each variant
once, as sh -c CMD. The winner is the fastest branch that exited with 0, or with --score
the one that scores highest. It is starred and kept, and the others are removed. The
parent does not change, unless --promote is given.

Variants run in the main container. With --image, each runs instead in a fresh container
that sees /workspace and the sandbox's running servers: --image hides what was installed
elsewhere.

The exit status is 1 if there is no winner. Ctrl-C removes every branch. With -d the
daemon runs it alone, and 'kosa8 job' and 'kosa8 top' follow it.

With --cluster and --registry, the branches run in pods on Kubernetes, 4 at a time in
each unless --max-concurrency is given, and the winner comes home.`
	cmd.Example = `  kosa8 explore web --variant "npm test" --variant "npm test -- --babel"
  kosa8 explore web --variants-file ideas.txt --score ./measure.sh --promote
  kosa8 explore web --variants-file attempts.txt --cluster prod --registry example.com/me/kosa8`
	flags, o := cmd.Flags(), &c.options
	listFlag(
		flags,
		&c.variants,
		"variant",
		"",
		"try the shell command `CMD`; two or more are needed, or one with -d",
		parseText,
	)
	listFlag(flags, &c.variantFiles, "variants-file", "",
		"also try each line of `FILE`; - is standard input", parseText)
	listFlag(flags, &c.labels, "label", "", "label the variants in order: the first `L` goes to the first", parseText)
	valueFlag(flags, &o.Image, "image", "", "run each variant in a fresh container from `REF`, "+
		"which hides what was installed outside /workspace", parseText)
	valueFlag(flags, &o.Timeout, "timeout", "", "give each variant `DURATION` (default 2m)", parseDuration)
	valueFlag(flags, &o.ScoreCommand, "score", "",
		"run `CMD` in each successful branch; its last line is the score, and one above 0 can win", parseText)
	flags.BoolVarP(
		&c.detach,
		"detach",
		"d",
		false,
		"print a job's id once the branches are forked, and leave it running",
	)
	flags.BoolVar(&o.AnyScore, "any-score", false, "let a score of 0 or less win too")
	valueFlag(flags, &o.Keep, "keep", "",
		"keep the branch with this `NAME|LABEL|INDEX` instead of the winner; indexes start at 1", parseText)
	flags.BoolVar(&o.KeepAll, "keep-all", false, "keep every branch")
	flags.BoolVar(&o.Promote, "promote", false, "checkpoint the parent, then give the winner its name and ports")
	valueFlag(flags, &o.MaxConcurrency, "max-concurrency", "",
		"run at most `N` branches at once; the others wait, paused (default all)", parseCount)
	c.env.register(flags, "for every variant")
	valueFlag(flags, &o.Dir, "workdir", "w", "start every variant in `DIR`", parseText)
	flags.BoolVar(&o.FirstSuccess, "first-success", false, "stop the other branches once one passes")
	valueFlag(flags, &c.logDir, "log-dir", "", "write every branch's whole output and patch to `DIR`", parseText)
	valueFlag(flags, &o.TTL, "ttl", "",
		"remove the kept branches after `DURATION` (default: with the parent's TTL)", parseDuration)
	clusterFlags(flags, &c.cluster)
	completeFlag(cmd, "image", completeWith(imageNames))
	return completing(cmd, sandboxNames)
}

func (c *exploreCommand) run(ctx context.Context, daemon *client.Client, args []string) error {
	if err := c.checkCluster(); err != nil {
		return err
	}
	candidates, err := c.candidates()
	if err != nil {
		return err
	}
	if c.options.Env, err = c.env.resolve(); err != nil {
		return err
	}
	if c.logDir != "" && c.detach {
		return usagef("with -d, give --log-dir to 'kosa8 job wait' or 'kosa8 job result'")
	} else if c.logDir != "" {
		logs, err := openLogDir(c.logDir)
		if err != nil {
			return fmt.Errorf("--log-dir: %w", fileError(err))
		}
		defer logs.Close()
		c.options.Log = func(branch, stream string) (io.WriteCloser, error) {
			return createLog(logs, branch, stream)
		}
	}
	s := daemon.Sandbox(args[0])
	if c.cluster.Context != "" {
		return c.runOnCluster(ctx, daemon, s.Name(), candidates)
	} else if c.detach {
		return c.start(ctx, s, candidates)
	}
	result, err := c.explore(ctx, s, candidates)
	if err != nil {
		return err
	}
	status, err := c.showResult(&result.ExploreResult, c.options.Promote)
	return cmp.Or(err, error(status))
}

func (c *exploreCommand) start(ctx context.Context, s *client.Sandbox, candidates []client.Candidate) error {
	bars := c.transfers()
	c.options.Registry = bars.registry()
	job, err := s.StartExplore(ctx, candidates, c.options)
	if bars.close(); err != nil {
		return err
	}
	return c.print(job, line("%s", job.ID))
}

func (a *app) showFork(branches int, ms float64) {
	fmt.Fprintf(a.Stdout, "forked %d branches in %.0fms\n\n", branches, ms)
}

// showResult prints what an explore found, and returns the status to exit with.
func (a *app) showResult(result *types.ExploreResult, promote bool) (exitStatus, error) {
	a.warn(result.Warnings...)
	if err := a.print(result, summary(result)); err != nil {
		return 0, err
	}
	if !a.json && result.Winner == nil {
		fmt.Fprint(a.Stderr, troubles(result))
	}
	if result.Winner == nil || promote && !result.Promoted {
		return statusFailure, nil
	}
	return 0, nil
}

func (c *exploreCommand) candidates() ([]client.Candidate, error) {
	for _, name := range c.variantFiles {
		var variants []string
		var err error
		if name == "-" {
			variants, err = textfile.ParseVariants("standard input", c.Stdin)
		} else {
			variants, err = parseFile(name, textfile.ParseVariants)
		}
		if err != nil {
			return nil, err
		}
		c.variants = append(c.variants, variants...)
	}
	switch count := len(c.variants); {
	case count == 0, count == 1 && !c.detach:
		return nil, usagef("explore needs at least two variants, and was given %d; use --variant or --variants-file",
			count)
	case count > types.MaxChildren && c.cluster.Context == "", count > delegate.MaxVariants:
		return nil, usagef("explore takes at most %d variants, or %d with --cluster, and was given %d",
			types.MaxChildren, delegate.MaxVariants, count)
	case count < len(c.labels):
		return nil, usagef("there are %d labels for %d variants", len(c.labels), count)
	}
	candidates := make([]client.Candidate, len(c.variants))
	for i, variant := range c.variants {
		if candidates[i].Command = variant; i < len(c.labels) {
			candidates[i].Label = c.labels[i]
		}
	}
	return candidates, nil
}

// explore shows the image's download and then the branches, while it waits for the result.
func (c *exploreCommand) explore(ctx context.Context, s *client.Sandbox,
	candidates []client.Candidate) (*client.ExploreResult, error) {
	bars, live := c.transfers(), c.liveDisplay()
	defer bars.close()
	defer live.close()
	c.options.Registry = bars.registry()
	titles := mapped(candidates, func(c client.Candidate) string {
		return strings.TrimPrefix(c.Label+": ", ": ") + c.Command
	})
	c.options.Events = func(event client.ExploreEvent) {
		if event.Kind == "forked" {
			bars.close()
			if !c.json {
				c.showFork(len(event.Branches), event.ForkMS)
			}
		}
		if c.animated() {
			showEvent(live, event, titles)
		}
	}
	return s.Explore(ctx, candidates, c.options)
}

func inVariantOrder(result *types.ExploreResult) []client.Outcome {
	return slices.SortedFunc(slices.Values(result.Branches), func(a, b client.Outcome) int {
		return cmp.Compare(a.Index, b.Index)
	})
}

func summary(result *types.ExploreResult) string {
	text := result.Table()
	if result.Winner != nil {
		text += line("winner: %s", *result.Winner)
	} else if slices.ContainsFunc(result.Branches, func(o client.Outcome) bool { return o.OK }) {
		text += "no winner: no branch scored above 0; --any-score lets the best win all the same\n"
	} else {
		text += "no winner: all variants failed\n"
	}
	if result.Promoted {
		text += line("promoted: to undo it, run 'kosa8 rewind %s --to %s'",
			result.Parent, cmp.Or(result.Checkpoint, "before-promote"))
	}
	var kept []string
	for _, o := range inVariantOrder(result) {
		if o.Kept {
			kept = append(kept, o.Name)
		}
	}
	if len(kept) > 1 || len(kept) == 1 && (result.Winner == nil || kept[0] != *result.Winner) {
		text += line("kept: %s", strings.Join(kept, " "))
	}
	return text
}

// troubles says what the table cannot: how each branch ended.
func troubles(result *types.ExploreResult) string {
	var text strings.Builder
	for _, o := range inVariantOrder(result) {
		text.WriteString("\n" + line("%s: %s", o.Name, ending(o)))
		if strings.TrimSpace(o.Output) == "" {
			text.WriteString(indent("(no output)"))
		} else {
			text.WriteString(indent(lastLines(o.Output, outputLines)))
		}
	}
	return text.String()
}

func ending(o client.Outcome) string {
	switch {
	case o.Error != "":
		return termtext.Line(o.Error)
	case o.OK:
		return fmt.Sprintf("ok, with score %.6g", o.Score)
	case o.ExitCode != nil:
		return fmt.Sprintf("exit status %d", *o.ExitCode)
	}
	return "failed"
}
