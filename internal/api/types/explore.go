package types

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// Candidate is one approach to try. Set either Command or Func.
type Candidate struct {
	Label   string        `json:"label,omitempty"`
	Command string        `json:"command,omitempty"` // run with sh -c
	Env     []string      `json:"env,omitempty"`     // KEY=VALUE, for Command and the score command
	Files   []File        `json:"files,omitempty"`   // written to the branch first
	Edits   []Edit        `json:"edits,omitempty"`   // made next, in order; one that does not fit fails the branch
	Timeout time.Duration `json:"-"`                 // default ExploreOptions.Timeout
	// Func is given the live branch, and its value becomes the outcome's. Its context ends at the timeout, and
	// Explore does not wait for it after that.
	Func func(ctx context.Context, branch *Sandbox) (value any, err error) `json:"-"`
}

// File is a file to write, as WriteFile does.
type File struct {
	Path string      `json:"path"`
	Data []byte      `json:"data"`
	Mode fs.FileMode `json:"mode,omitempty"`
}

// Edit replaces exact text in a file. In a file whose lines all end in CRLF, LF stands for that.
type Edit struct {
	Path string `json:"path"`
	Old  string `json:"old"` // must be there exactly once, unless All is set
	New  string `json:"new"`
	All  bool   `json:"all,omitempty"`
}

// ExploreOptions configure Explore. The zero value is valid.
type ExploreOptions struct {
	// Image runs each command in a fresh container from that image, which sees /workspace and the sandbox's
	// servers but nothing that was installed elsewhere. By default commands run in the main container.
	Image    string          `json:"image,omitempty"`
	Registry RegistryOptions `json:"registry,omitzero"`
	Env      []string        `json:"env,omitempty"`
	Dir      string          `json:"dir,omitempty"`
	Timeout  time.Duration   `json:"-"` // for each body, and again for each scorer; default 2 minutes

	// MaxConcurrency limits how many branches run or are scored at once; 0 is all. The others wait, paused.
	MaxConcurrency int `json:"max_concurrency,omitempty"`
	// FirstSuccess stops the other branches once one is ok and could win.
	FirstSuccess bool `json:"first_success,omitempty"`

	// ScoreCommand runs in each branch that is ok. The last line that it prints is the score.
	ScoreCommand string `json:"score_command,omitempty"`
	// Score is called instead for each branch that ran, ok or not. With neither, ok scores 1 and the rest 0.
	Score func(ctx context.Context, branch *Sandbox, outcome Outcome) (float64, error) `json:"-"`
	// RequireOK lets only a branch win that is ok and has no Cause, whatever the others score.
	RequireOK bool `json:"require_ok,omitempty"`
	// AnyScore is RequireOK, and lets such a branch win with a score of 0 or less.
	AnyScore bool `json:"any_score,omitempty"`

	// Keep is the name, label or 1-based index of the branch to keep instead of the winner. If it matches
	// nothing, all are kept.
	Keep    string `json:"keep,omitempty"`
	KeepAll bool   `json:"keep_all,omitempty"`
	// Promote checkpoints the parent, and then puts the winner in its place, under its name and ports.
	Promote bool          `json:"promote,omitempty"`
	TTL     time.Duration `json:"-"` // of the branches that are kept; 0 gives them the parent's deadline

	// Events is told of progress. Calls do not overlap.
	Events func(ExploreEvent) `json:"-"`
	// Log opens a destination for a branch's whole "stdout", "stderr" or "patch". It is called concurrently for
	// different branches, and all that it returns is closed before Explore returns.
	Log func(branch, stream string) (io.WriteCloser, error) `json:"-"`
}

// ExploreEvent reports progress.
type ExploreEvent struct {
	Kind     string   `json:"kind"`               // forked, and then for each branch started, scoring and finished
	ForkMS   float64  `json:"fork_ms,omitempty"`  // with forked
	Job      string   `json:"job,omitempty"`      // with forked
	Branches []string `json:"branches,omitempty"` // with forked, in the candidates' order
	Index    int      `json:"index,omitempty"`    // 1-based
	Branch   string   `json:"branch,omitempty"`
	Outcome  *Outcome `json:"outcome,omitempty"` // with finished
}

// ErrSuperseded is the error of a branch that FirstSuccess stopped.
var ErrSuperseded = fault.New(fault.Canceled, "stopped, since another branch passed first")

// ErrDetachedFunction refuses what only a caller that stays could do.
var ErrDetachedFunction = fault.New(fault.Invalid,
	"a detached explore cannot call back: give it commands and a score command, and read its logs from the job")

const (
	maxVariantWidth = 80
	maxNoteWidth    = 300
)

// Outcome is how one branch did. Its text comes from the guest, and is not escaped.
type Outcome struct {
	Index   int    `json:"index"` // the candidate's place, from 1
	Name    string `json:"name"`
	Label   string `json:"label"`
	Variant string `json:"variant"` // the command; empty for a function

	OK         bool    `json:"ok"` // the body completed and, if it was a command, exited with 0
	Score      float64 `json:"score"`
	ExitCode   *int    `json:"exit_code"` // nil for a function, or a command that did not end
	TimedOut   bool    `json:"timed_out"`
	DurationMS float64 `json:"duration_ms"` // of the body alone
	Value      any     `json:"value"`       // what a function returned
	Error      string  `json:"error"`       // why the body or the scorer failed, other than by an exit code
	// Cause sorts what went wrong, if more is known than an exit code: not_started, canceled, lost, crashed,
	// container_lost, host_disk_full, out_of_memory, scorer_failed, or exec_failed for a function that returned a
	// failed
	// command's result. A branch with one of the first six is not ok, is not scored, and cannot win.
	Cause     string `json:"cause,omitempty"`
	Warning   string `json:"warning,omitempty"`   // why the branch may be worse than OK and Score say
	Traceback string `json:"traceback,omitempty"` // of a function or scorer that panicked or raised

	Output     string `json:"output"` // the last 4 KiB of both streams together
	StdoutTail string `json:"stdout_tail"`
	StderrTail string `json:"stderr_tail"`

	// FilesChanged has up to 200 of the files changed since the fork, with those that git ignores last. Paths
	// under /workspace are relative to it.
	FilesChanged   []Change `json:"files_changed"`
	FilesTruncated bool     `json:"files_truncated"`
	// LinesAdded and LinesRemoved count the branch's own changes to the copied folder, without what git ignores.
	// They are nil if that cannot be told: the parent is paused or has changed those files, or they exceed 64 MiB.
	LinesAdded   *int `json:"lines_added"`
	LinesRemoved *int `json:"lines_removed"`

	// Node is the host that it ran on, if its explore was spread over a cluster. Runs is then how often it was started:
	// more than once if a pod ended under it. The outcome is that of one run.
	Node string `json:"node,omitempty"`
	Runs int    `json:"runs,omitempty"`

	Kept    bool     `json:"kept"`
	Sandbox *Sandbox `json:"-"` // if kept
}

// ExploreResult is what Explore found.
type ExploreResult struct {
	Parent   string    `json:"parent"`
	ForkMS   float64   `json:"fork_ms"`
	Winner   *string   `json:"winner"`   // its name, which after a promotion is the parent's; nil if there is none
	Promoted bool      `json:"promoted"` // false, with a warning and the winner kept, if promotion failed
	Branches []Outcome `json:"branches"` // best first
	Warnings []string  `json:"warnings"`
	// Checkpoint is the id of the checkpoint that undoes the promotion.
	Checkpoint string `json:"checkpoint,omitempty"`
	Job        string `json:"job,omitempty"` // the id under which the result, output and patches are kept
}

// Best returns the winner's outcome, or nil.
func (r *ExploreResult) Best() *Outcome {
	for i := range r.Branches {
		if r.Winner != nil && r.Branches[i].Name == *r.Winner {
			return &r.Branches[i]
		}
	}
	return nil
}

// Table renders the branches in the candidates' order, with the winner starred, and then a line for each that has a
// cause or a warning. It is safe to show on a terminal.
func (r *ExploreResult) Table() string {
	rows := slices.SortedStableFunc(slices.Values(r.Branches), func(a, b Outcome) int {
		return cmp.Compare(a.Index, b.Index)
	})
	scored := slices.ContainsFunc(rows, func(o Outcome) bool { return o.OK && o.Score != 1 || !o.OK && o.Score != 0 })
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	spread := slices.ContainsFunc(rows, func(o Outcome) bool { return o.Node != "" })
	line := func(name, result, score, time, node, variant string) {
		if scored {
			result += "\t" + score
		}
		if spread {
			time += "\t" + node
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", name, result, time, variant)
	}
	line("BRANCH", "RESULT", "SCORE", "TIME", "NODE", "VARIANT")
	for _, o := range rows {
		mark := " "
		if r.Winner != nil && o.Name == *r.Winner {
			mark = "*"
		}
		line(mark+termtext.Line(o.Name), o.result(),
			fmt.Sprintf("%.6g", o.Score), fmt.Sprintf("%.0fms", o.DurationMS), termtext.Line(o.Node), o.title())
	}
	table.Flush()
	for _, o := range rows {
		if note := o.note(); note != "" {
			fmt.Fprintf(&text, "!%s: %s\n", termtext.Line(o.Name), termtext.Cell(note, maxNoteWidth))
		}
	}
	return text.String()
}

func (o Outcome) note() string {
	if o.Warning == "" && (o.Cause == "" || o.Error == o.Cause) {
		return ""
	}
	first, _, _ := strings.Cut(cmp.Or(o.Warning, o.Error), "\n")
	return first
}

func (o Outcome) result() string {
	var remarks []string
	if o.Cause != "" && o.Cause != Verdict(o) {
		remarks = append(remarks, termtext.Line(strings.ReplaceAll(o.Cause, "_", " ")))
	}
	if o.Runs > 1 {
		remarks = append(remarks, fmt.Sprint(o.Runs, " runs"))
	}
	return strings.TrimSuffix(Verdict(o)+" ("+strings.Join(remarks, ", ")+")", " ()")
}

// Verdict sums an outcome up in one word.
func Verdict(o Outcome) string {
	switch {
	case o.OK:
		return "ok"
	case o.Cause == JobCanceled, o.Cause == JobLost:
		return o.Cause
	case o.TimedOut:
		return "timeout"
	case o.Error == ErrSuperseded.Error():
		return "stopped"
	}
	return "failed"
}

func (o Outcome) title() string {
	title := cmp.Or(o.Variant, o.Label, "(function)")
	if o.Label != "" && o.Variant != "" {
		title = o.Label + ": " + o.Variant
	}
	return termtext.Cell(title, maxVariantWidth)
}
