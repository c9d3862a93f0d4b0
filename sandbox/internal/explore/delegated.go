package explore

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

// A Delegated exploration is told how its branches did. One has a sandbox only once it has been delivered.
type Delegated struct {
	e       *Exploration
	stopped context.Context // ends once no more branches are wanted
	stop    context.CancelFunc

	mu         sync.Mutex // held for each step
	attendants int
	left       time.Time // when the last one did
}

// CheckDelegated is Check for an exploration that runs elsewhere.
func CheckDelegated(candidates []types.Candidate, o types.ExploreOptions) error {
	if o.KeepAll && len(candidates) > types.MaxChildren {
		return fault.New(fault.Invalid, "at most %d branches can be kept, and there are %d variants",
			types.MaxChildren, len(candidates))
	}
	return cmp.Or(refuseFunctions(candidates, o), check(candidates, o, delegate.MaxVariants))
}

// Delegate begins the job of input that has passed CheckDelegated. Its branches have the given names.
func Delegate(host Host, store *jobs.Store, detached bool, names []string, candidates []types.Candidate,
	options types.ExploreOptions) (*Delegated, error) {
	e := newExploration(host, candidates, options)
	about := e.describe(detached)
	about.Delegated = true
	if e.name(&about, host.Parent.Name(), names); e.Keep != "" && !e.KeepAll && e.named(e.Keep) == nil {
		return nil, fault.New(fault.Invalid, "no variant has the label or index %.100q, so it cannot be kept", e.Keep)
	}
	if err := e.begin(store, about); err != nil {
		return nil, errors.Join(err, e.job.Discard())
	}
	return e.Delegated(), nil
}

// Delegated takes over an exploration whose job is delegated.
func (e *Exploration) Delegated() *Delegated {
	d := &Delegated{e: e, left: time.Now()}
	d.stopped, d.stop = context.WithCancel(e.job.Command(0).Context())
	for _, b := range e.branches {
		if b.Stage == finished {
			d.finish(b)
		}
	}
	return d
}

// Job returns the exploration's job.
func (d *Delegated) Job() *jobs.Job { return d.e.job }

// Ready says that the origin has been taken, and so that a caller can attend. It comes before any step.
func (d *Delegated) Ready(warning string) {
	if d.left = time.Now(); warning != "" {
		d.e.warn("%s", warning)
	}
}

// Wanted lists the branches that stay whoever wins, and says whether the winner does.
func (d *Delegated) Wanted() (indexes []int, best bool) {
	for _, b := range d.e.toKeep(nil) {
		indexes = append(indexes, b.Outcome.Index)
	}
	return indexes, d.e.Promote || indexes == nil
}

// Attend returns once no more branches are wanted, or with toEnd once the job has ended.
func (d *Delegated) Attend(ctx context.Context, toEnd bool) error {
	count := func(change int) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.attendants, d.left = d.attendants+change, time.Now()
	}
	count(1)
	defer count(-1)
	if toEnd {
		return d.e.job.Await(ctx, nil)
	}
	select {
	case <-d.stopped.Done():
		return nil
	case <-ctx.Done():
		return fault.Cause(ctx)
	}
}

// Unattended says for how long nobody has attended.
func (d *Delegated) Unattended() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.attendants > 0 {
		return 0
	}
	return time.Since(d.left)
}

// step runs with the lock, unless the job has ended.
func (d *Delegated) step(do func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.e.job.Ended() {
		return ErrEnded(d.e.job)
	}
	return do()
}

// ErrEnded refuses a step of a job that has ended.
func ErrEnded(job *jobs.Job) error {
	about := job.Summary()
	return fault.New(fault.WrongState, "job %s has ended: %s", about.ID, cmp.Or(about.Error, about.State))
}

func (d *Delegated) onBranch(index int, do func(*branch) error) error {
	if index < 1 || index > len(d.e.branches) {
		return fault.New(fault.Invalid, "job %s has no branch %d", d.e.job.ID(), index)
	}
	return d.step(func() error { return do(d.e.branches[index-1]) })
}

// Start shows a branch as running.
func (d *Delegated) Start(index int, node string) error {
	return d.onBranch(index, func(b *branch) error {
		if b.Stage != finished {
			b.Outcome.Node = node
			b.announce(types.BranchRunning)
		}
		return nil
	})
}

// Report gives a branch its outcome, unless it has one.
func (d *Delegated) Report(r delegate.Report, logs delegate.Logs) error {
	if err := local.CheckScore(r.Outcome.Score); err != nil {
		return fault.New(fault.Invalid, "%w", err)
	}
	return d.onBranch(r.Outcome.Index, func(b *branch) error {
		if b.Stage == finished {
			return nil
		}
		stdout, stderr := b.command().Writers()
		if err := cmp.Or(logs[0](stdout), logs[1](stderr)); err != nil {
			return err
		}
		var failure error
		unkept := b.command().KeepPatch(func(w io.Writer) error { failure = logs[2](w); return failure })
		if failure != nil {
			return failure
		}
		o := r.Outcome
		o.Name, o.Label, o.Variant, o.Kept = b.Outcome.Name, b.Label, b.Command, false
		b.progress = progress{
			Stage: finished, Outcome: o, Warnings: r.Warnings, ForkMS: r.ForkMS,
			Ran: r.Ran, Scored: r.Scored, ScorerFailed: r.ScorerFailed,
		}
		if unkept != nil {
			b.warn("the patch of %s was not kept: %v", o.Name, unkept)
		}
		b.store()
		d.finish(b)
		return nil
	})
}

func (d *Delegated) finish(b *branch) {
	b.Stage, d.e.forkMS = finished, d.e.forkMS+b.ForkMS
	b.command().Close()
	if b.announce(types.BranchFinished); d.e.FirstSuccess && b.standing().Passed {
		d.stop()
	}
}

// Settle ends the branches that have no outcome, and returns the indexes of those that are still to be delivered.
func (d *Delegated) Settle(ending delegate.Ending) (wanted []int, _ error) {
	err := d.step(func() error {
		d.settle(ending)
		winner := d.e.winner()
		keep := d.e.toKeep(winner)
		for _, b := range d.e.branches {
			if b.Ran && b.sandbox == nil && (slices.Contains(keep, b) || b == winner && d.e.Promote) {
				wanted = append(wanted, b.Outcome.Index)
			}
		}
		return nil
	})
	return wanted, err
}

func (d *Delegated) settle(ending delegate.Ending) {
	e := d.e
	e.warnings, e.loss = append(e.warnings, ending.Warnings...), cmp.Or(e.loss, ending.Failure)
	for _, b := range e.branches {
		switch {
		case b.Stage == finished:
			continue
		case ending.Abandon || e.job.Canceled():
			b.abort(Canceled, jobs.ErrCanceled)
		case d.stopped.Err() != nil:
			b.fail(types.ErrSuperseded)
		default:
			e.loss = cmp.Or(e.loss, "some branches were never reported")
			b.abort(Lost, errors.New(Lost))
		}
		d.finish(b)
	}
}

// Deliver gives a branch the sandbox that adopt makes, unless it has one.
func (d *Delegated) Deliver(index int, adopt func(types.Outcome) (*types.Sandbox, error)) error {
	var outcome *types.Outcome
	err := d.onBranch(index, func(b *branch) error {
		if !b.Ran {
			return fault.New(fault.WrongState, "branch %d has not been reported to have run", index)
		} else if b.sandbox == nil {
			outcome = new(b.Outcome)
		}
		return nil
	})
	if outcome == nil {
		return err
	}
	made, err := adopt(*outcome)
	if err != nil {
		return err
	}
	err = d.onBranch(index, func(b *branch) error {
		if b.sandbox == nil {
			b.sandbox, made = made, nil
			b.SandboxID = b.sandbox.Info().ID
			b.store()
		}
		return nil
	})
	if made != nil {
		d.e.host.Remove(made)
	}
	return err
}

// Conclude ends the job. If ctx ends, nothing is kept.
func (d *Delegated) Conclude(ctx context.Context, ending delegate.Ending) error {
	return d.step(func() (err error) {
		if d.settle(ending); ending.Abandon {
			d.e.abandon(fault.New(fault.Canceled, "%s", cmp.Or(ending.Failure, "its caller gave up")))
		} else {
			_, err = d.e.finish(ctx)
		}
		if d.e.job.Ended() {
			d.stop()
		}
		return err
	})
}

// Report describes the only branch of an exploration that has run.
func (e *Exploration) Report() delegate.Report {
	report := e.branches[0].report()
	report.ForkMS = e.forkMS
	return *report
}
