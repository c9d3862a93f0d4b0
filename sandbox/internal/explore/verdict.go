package explore

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
)

// The values of Outcome.Cause.
const (
	NotStarted    = "not_started"
	Crashed       = "crashed"
	ContainerLost = "container_lost"
	HostDiskFull  = "host_disk_full"
	OutOfMemory   = "out_of_memory"
	ScorerFailed  = "scorer_failed"
	ExecFailed    = "exec_failed"
)

// Harm is what has befallen a branch since its fork. The zero value is none.
type Harm struct {
	Cause, Text string
	Fatal       bool // it is no longer a true copy, whatever its command said
}

// examine names the cause of a failure, and fails a branch that only seems ok.
func (b *branch) examine(ctx context.Context) {
	o, harm := &b.outcome, b.e.host.Harm(ctx, b.sandbox, b.container)
	switch {
	case harm.Cause == "" || harm == b.harm:
		return
	case !harm.Fatal && o.OK && o.Cause == "":
		b.caution(harm.Text)
	case !strings.Contains(o.Error, harm.Text):
		b.fail(errors.New(harm.Text))
		fallthrough
	default:
		o.Cause = harm.Cause
	}
	if b.harm = harm; harm.Fatal {
		o.OK, o.Score, o.Warning = false, 0, ""
	}
}

// caution adds to the outcome's warning.
func (b *branch) caution(text string) {
	b.outcome.Warning = strings.TrimPrefix(b.outcome.Warning+"; "+text, "; ")
}

// canWin reports whether the branch wins if none is better.
func (b *branch) canWin() bool {
	o := &b.outcome
	if (b.e.RequireOK || b.e.AnyScore) && (!o.OK || o.Cause != "") {
		return false
	}
	return o.Score > 0 || b.e.AnyScore && b.scored
}

// rank puts those first that can win, and sorts by score, and then by speed. A branch that never ran has no speed.
func rank(branches []*branch) []*branch {
	unless := func(good bool) int {
		if good {
			return 0
		}
		return 1
	}
	return slices.SortedStableFunc(slices.Values(branches), func(a, b *branch) int {
		return cmp.Or(
			cmp.Compare(unless(a.canWin()), unless(b.canWin())),
			cmp.Compare(b.outcome.Score, a.outcome.Score),
			cmp.Compare(unless(a.ran), unless(b.ran)),
			cmp.Compare(a.outcome.DurationMS, b.outcome.DurationMS))
	})
}

// doubt warns of what the ranking hides: scorers that failed, and a winner that did.
func (e *exploration) doubt(winner *branch) {
	for _, b := range e.branches {
		o := &b.outcome
		if b == winner && !o.OK {
			b.caution("it won by its score although it failed" + strings.TrimSuffix(": "+o.Error, ": "))
		}
		if b == winner && o.Warning != "" {
			e.warn("%s: %s", o.Name, o.Warning)
		} else if b.scorerFailed {
			e.warn("%s: %s", o.Name, o.Error)
		}
	}
}
