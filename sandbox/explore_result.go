package sandbox

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const maxVariantWidth = 80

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

	Output     string `json:"output"` // the last 4 KiB of both streams together
	StdoutTail string `json:"stdout_tail"`
	StderrTail string `json:"stderr_tail"`

	// FilesChanged has up to 200 of the files changed since the fork, with those that git ignores last. Paths
	// under /workspace are relative to it.
	FilesChanged   []Change `json:"files_changed"`
	FilesTruncated bool     `json:"files_truncated"`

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

// Table renders the branches in the candidates' order, with the winner starred. It is safe to show on a terminal.
func (r *ExploreResult) Table() string {
	rows := slices.SortedStableFunc(slices.Values(r.Branches), func(a, b Outcome) int { return cmp.Compare(a.Index, b.Index) })
	scored := slices.ContainsFunc(rows, func(o Outcome) bool { return o.OK && o.Score != 1 || !o.OK && o.Score != 0 })
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	line := func(name, result, score, time, variant string) {
		if scored {
			result += "\t" + score
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", name, result, time, variant)
	}
	line("BRANCH", "RESULT", "SCORE", "TIME", "VARIANT")
	for _, o := range rows {
		mark := " "
		if r.Winner != nil && o.Name == *r.Winner {
			mark = "*"
		}
		line(mark+termtext.Line(o.Name), o.result(), fmt.Sprintf("%.6g", o.Score), fmt.Sprintf("%.0fms", o.DurationMS), o.title())
	}
	table.Flush()
	return text.String()
}

func (o Outcome) result() string {
	switch {
	case o.OK:
		return "ok"
	case o.TimedOut:
		return "timeout"
	case o.Error == errSuperseded.Error():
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
