package explore

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// The values of Outcome.Cause.
const (
	NotStarted    = "not_started"
	Canceled      = types.JobCanceled
	Lost          = types.JobLost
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
	o, harm := &b.Outcome, b.e.host.Harm(ctx, b.sandbox, b.Container)
	switch {
	case harm.Cause == "" || harm == b.Harm:
		return
	case !harm.Fatal && o.OK && o.Cause == "":
		b.caution(harm.Text)
	case !strings.Contains(o.Error, harm.Text):
		b.fail(errors.New(harm.Text))
		fallthrough
	default:
		o.Cause = harm.Cause
	}
	if b.Harm = harm; harm.Fatal {
		o.OK, o.Score, o.Warning = false, 0, ""
	}
}

// caution adds to the outcome's warning.
func (b *branch) caution(text string) {
	b.Outcome.Warning = strings.TrimPrefix(b.Outcome.Warning+"; "+text, "; ")
}

func (b *branch) report() *delegate.Report {
	return &delegate.Report{
		Outcome: b.Outcome, Warnings: b.Warnings, Ran: b.Ran, Scored: b.Scored, ScorerFailed: b.ScorerFailed,
	}
}

func (b *branch) standing() delegate.Standing { return b.report().Standing(&b.e.ExploreOptions) }

func compare(a, b *branch) int { return delegate.Compare(a.standing(), b.standing()) }

// rank puts the best first.
func rank(branches []*branch) []*branch {
	return slices.SortedStableFunc(slices.Values(branches), compare)
}

// winner is nil if there is none.
func (e *Exploration) winner() *branch {
	if best := slices.MinFunc(e.branches, compare); best.standing().CanWin {
		return best
	}
	return nil
}

// doubt warns of what the ranking hides: scorers that failed, and a winner that did.
func (e *Exploration) doubt(winner *branch) {
	for _, b := range e.branches {
		o := &b.Outcome
		if b == winner && !o.OK {
			b.caution("it won by its score although it failed" + strings.TrimSuffix(": "+o.Error, ": "))
		}
		if b == winner && o.Warning != "" {
			e.warn("%s: %s", o.Name, o.Warning)
		} else if b.ScorerFailed {
			e.warn("%s: %s", o.Name, o.Error)
		}
	}
}
