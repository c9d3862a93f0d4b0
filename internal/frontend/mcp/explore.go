package mcp

import (
	"cmp"
	"context"
	"fmt"
	"unicode/utf8"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// daemonTail is how much of each stream an outcome holds.
const daemonTail = 4 << 10

type variant struct {
	Label   string            `json:"label,omitempty"`
	Command string            `json:"command" jsonschema:"run with sh -c; the variant is ok if it exits with 0"`
	Files   []fileInput       `json:"files,omitempty" jsonschema:"written to the branch first"`
	Edits   []fileEdit        `json:"edits,omitempty" jsonschema:"made next, in order; cheaper than whole files"`
	Env     map[string]string `json:"env,omitempty"`
	Timeout float64           `json:"timeout_seconds,omitempty"`
}

type exploreInput struct {
	target
	Variants       []variant         `json:"variants" jsonschema:"from 1 to 256"`
	ScoreCommand   string            `json:"score_command,omitempty"`
	Env            map[string]string `json:"env,omitempty" jsonschema:"for every variant"`
	Dir            string            `json:"cwd,omitempty" jsonschema:"default /workspace"`
	Timeout        float64           `json:"timeout_seconds,omitempty" jsonschema:"for each variant; default 120"`
	MaxConcurrency uint16            `json:"max_concurrency,omitempty"`
	FirstSuccess   bool              `json:"first_success,omitempty" jsonschema:"stop the others once one passes"`
	AnyScore       bool              `json:"any_score,omitempty" jsonschema:"let a score of 0 or less win too"`
	KeepAll        bool              `json:"keep_all,omitempty" jsonschema:"keep the losers too"`
	Promote        bool              `json:"promote,omitempty"`
	TTL            float64           `json:"ttl_seconds,omitempty"`
	Wait           float64           `json:"wait_seconds,omitempty"`
}

func (exploreInput) descriptions() map[string]string {
	return map[string]string{
		"score_command": "runs in each branch that is ok, and the last line that it prints is the score; " +
			"by default ok scores 1",
		"max_concurrency": "how many branches run at once; default 4",
		"promote":         "checkpoint the parent, and put the winner in its place, under its name",
		"wait_seconds":    waitHelp,
		"ttl_seconds":     "delete the kept branches after this long",
	}
}

type branchOutput struct {
	Index      int     `json:"index" jsonschema:"the variant's place, from 1"`
	Name       string  `json:"name"`
	Label      string  `json:"label"`
	OK         bool    `json:"ok"`
	Score      float64 `json:"score"`
	ExitCode   *int    `json:"exit_code"`
	TimedOut   bool    `json:"timed_out"`
	DurationMS float64 `json:"duration_ms"`

	StdoutTail      string `json:"stdout_tail"`
	StderrTail      string `json:"stderr_tail"`
	OutputTruncated bool   `json:"output_truncated" jsonschema:"a tail reached its limit, so earlier output is missing"`

	FilesChanged   []client.Change `json:"files_changed" jsonschema:"since the fork, with those that git ignores last"`
	FilesTruncated bool            `json:"files_truncated"`
	LinesAdded     *int            `json:"lines_added,omitempty" jsonschema:"since the fork, in the copied folder"`
	LinesRemoved   *int            `json:"lines_removed,omitempty"`
	Error          string          `json:"error,omitempty" jsonschema:"why it failed, other than by its exit code"`
	Cause          string          `json:"cause,omitempty" jsonschema:"such as out_of_memory or scorer_failed"`
	Warning        string          `json:"warning,omitempty" jsonschema:"such as that egress was refused"`
	Kept           bool            `json:"kept" jsonschema:"it is now a sandbox"`
}

type exploreOutput struct {
	Winner   *string        `json:"winner" jsonschema:"the winning sandbox's name; null if no branch scored above 0"`
	Promoted bool           `json:"promoted"`
	ForkMS   float64        `json:"fork_ms"`
	Branches []branchOutput `json:"branches" jsonschema:"best first"`
	Warnings []string       `json:"warnings,omitempty"`

	Checkpoint string `json:"checkpoint,omitempty" jsonschema:"rewind to this id to undo the promotion"`
	Job        string `json:"job,omitempty" jsonschema:"has every branch's output and patch, for sandbox_job_logs"`
	Running    bool   `json:"running,omitempty" jsonschema:"there is no result yet; call sandbox_job_wait"`
}

func (v variant) candidate() (client.Candidate, error) {
	env, err := environment(v.Env)
	if err != nil {
		return client.Candidate{}, err
	}
	c := client.Candidate{Label: v.Label, Command: v.Command, Env: env, Timeout: seconds(v.Timeout)}
	for _, e := range v.Edits {
		c.Edits = append(c.Edits, e.edit(e.Path))
	}
	for _, f := range v.Files {
		file, err := f.decode()
		if err != nil {
			return c, err
		}
		c.Files = append(c.Files, file)
	}
	return c, nil
}

func (s *server) explore(ctx context.Context, progress *reporter, in exploreInput) (exploreOutput, error) {
	env, err := environment(in.Env)
	patience, waitErr := s.patience(in.Wait)
	if err = cmp.Or(err, waitErr); err != nil {
		return exploreOutput{}, err
	}
	candidates := make([]client.Candidate, len(in.Variants))
	for i, v := range in.Variants {
		if candidates[i], err = v.candidate(); err != nil {
			return exploreOutput{}, fmt.Errorf("variant %d: %w", i+1, err)
		}
	}
	box, options := s.client.Sandbox(in.Name), client.ExploreOptions{
		Env: env, Dir: in.Dir, Timeout: seconds(in.Timeout), TTL: seconds(in.TTL),
		KeepAll: in.KeepAll, Promote: in.Promote, AnyScore: in.AnyScore,
		MaxConcurrency: int(in.MaxConcurrency), FirstSuccess: in.FirstSuccess, ScoreCommand: in.ScoreCommand,
	}
	if patience > 0 {
		job, err := box.StartExplore(ctx, candidates, options)
		if err == nil {
			job, err = s.awaitJob(ctx, job.ID, patience)
		}
		if job.Result == nil {
			return exploreOutput{Branches: []branchOutput{}, Job: job.ID, Running: true}, err
		}
		return summarizeAll(job.Result), nil
	}
	finished := 0
	options.Events = func(event client.ExploreEvent) {
		switch event.Kind {
		case "forked":
			progress.say("forked %d branches in %.0fms", len(event.Branches), event.ForkMS)
		case "finished":
			finished++
			progress.say("variant %d finished (%d of %d)", event.Index, finished, len(candidates))
		}
	}
	result, err := box.Explore(ctx, candidates, options)
	if err != nil {
		return exploreOutput{}, err
	}
	return summarizeAll(&result.ExploreResult), nil
}

func summarizeAll(result *types.ExploreResult) exploreOutput {
	out := exploreOutput{
		Winner: result.Winner, Promoted: result.Promoted, ForkMS: result.ForkMS, Warnings: fitWarnings(result.Warnings),
		Checkpoint: result.Checkpoint, Job: result.Job,
	}
	for _, outcome := range result.Branches {
		out.Branches = append(out.Branches, summarize(outcome, len(result.Branches)))
	}
	return out
}

// summarize gives an outcome its share of the limits.
func summarize(o client.Outcome, branches int) branchOutput {
	share := min(maxTails/(2*branches), daemonTail)
	stdout, stdoutCut := tail(o.StdoutTail, share)
	stderr, stderrCut := tail(o.StderrTail, share)
	daemonCut := max(len(o.StdoutTail), len(o.StderrTail)) > daemonTail-utf8.UTFMax
	files, filesCut := fitChanges(o.FilesChanged, maxChanges/branches)
	return branchOutput{
		Index: o.Index, Name: o.Name, Label: o.Label, OK: o.OK, Score: o.Score, ExitCode: o.ExitCode,
		TimedOut: o.TimedOut, DurationMS: o.DurationMS, Error: shorten(o.Error, min(share, maxMessage)), Kept: o.Kept,
		StdoutTail: stdout, StderrTail: stderr, OutputTruncated: stdoutCut || stderrCut || daemonCut,
		FilesChanged: files, FilesTruncated: o.FilesTruncated || filesCut,
		LinesAdded: o.LinesAdded, LinesRemoved: o.LinesRemoved, Cause: o.Cause,
		Warning: shorten(o.Warning, min(share, maxMessage)),
	}
}

func fitWarnings(warnings []string) (shown []string) {
	const most = 5
	for _, warning := range warnings[:min(len(warnings), most)] {
		shown = append(shown, shorten(warning, maxMessage))
	}
	if len(warnings) > most {
		shown = append(shown, fmt.Sprintf("%d more warnings were cut", len(warnings)-most))
	}
	return shown
}
