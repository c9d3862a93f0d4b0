// Package explore runs candidates in the forks of a sandbox, scores them, and decides which to keep.
package explore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

const (
	defaultBranchTimeout = 2 * time.Minute
	// guestRequests is how many times a branch waits for its guest, besides in its body and its scorer.
	guestRequests = 4
)

// A Host gives an exploration what the methods of a Sandbox do not.
type Host struct {
	Parent       *types.Sandbox
	GuestTimeout time.Duration // for a request that ought to be quick

	// Fork makes a job's branches, which track their changes. Those after the first awake stay paused.
	Fork func(ctx context.Context, job string, labels []string, awake int, ttl time.Duration) (*types.ForkResult, error)
	// StartContainer is nil if commands run in the main container.
	StartContainer func(ctx context.Context, branch *types.Sandbox) (id string, _ error)
	// Changes lists the files that changed since the fork, and says whether there were more than limit.
	Changes func(ctx context.Context, branch *types.Sandbox, container string, limit int) ([]types.Change, bool, error)
	// Lines counts the lines that were added and removed since the fork, given what Changes said.
	Lines func(ctx context.Context, branch *types.Sandbox, changed []types.Change, more bool) (int, int, error)
	// Keep makes a branch a sandbox like any other.
	Keep    func(ctx context.Context, branch *types.Sandbox, expires time.Time) error
	Promote func(ctx context.Context, winner *types.Sandbox) (checkpoint string, _ error)
	Harm    func(ctx context.Context, branch *types.Sandbox, container string) Harm
	Remove  func(branch *types.Sandbox)

	// The rest is for a detached exploration, which the host's closing does not cancel.

	Closing func() bool
	// Within runs a step that closing cancels and waits for.
	Within func(ctx context.Context, step func(context.Context) error) error
	// Run runs a command so that it outlasts this process.
	Run  func(ctx context.Context, branch *types.Sandbox, command types.Command, task jobs.Task) (types.Exit, error)
	Sync func(ctx context.Context, branch *types.Sandbox) error
	// Revived waits until a branch is back in memory, or says why it will not be.
	Revived func(ctx context.Context, branch *types.Sandbox) error
}

func checkCandidate(c types.Candidate) error {
	if (strings.TrimSpace(c.Command) == "") == (c.Func == nil) {
		return fault.New(fault.Invalid, "it needs either a command or a function")
	}
	if slices.ContainsFunc(c.Files, func(f types.File) bool { return f.Path == "" }) {
		return fault.New(fault.Invalid, "one of its files has no path")
	}
	command := types.Shell(c.Command)
	command.Env, command.Timeout = c.Env, c.Timeout
	return cmp.Or(history.CheckLabel(c.Label), local.CheckEdits(c.Edits), types.CheckCommand(command))
}

// Check refuses what Run cannot do.
func Check(candidates []types.Candidate, o types.ExploreOptions) error {
	switch {
	case len(candidates) < 1 || len(candidates) > types.MaxChildren:
		return fault.New(fault.Invalid, "explore needs from 1 to %d variants, and was given %d",
			types.MaxChildren, len(candidates))
	case o.MaxConcurrency < 0:
		return fault.New(fault.Invalid, "the concurrency is %d; it cannot be negative", o.MaxConcurrency)
	case o.Score != nil && o.ScoreCommand != "":
		return fault.New(fault.Invalid, "give a score command or a score function, not both")
	}
	for i, c := range candidates {
		if err := checkCandidate(c); err != nil {
			return fmt.Errorf("variant %d: %w", i+1, err)
		}
	}
	shared := types.Shell(o.ScoreCommand)
	shared.Env, shared.Dir, shared.Timeout = o.Env, o.Dir, o.Timeout
	return cmp.Or(types.CheckCommand(shared), types.CheckDuration("TTL", o.TTL))
}

// CheckDetached is Check for an exploration that has no caller to come back to.
func CheckDetached(candidates []types.Candidate, o types.ExploreOptions) error {
	isFunc := func(c types.Candidate) bool { return c.Func != nil }
	if slices.ContainsFunc(candidates, isFunc) || o.Score != nil || o.Events != nil || o.Log != nil {
		return types.ErrDetachedFunction
	}
	return Check(candidates, o)
}

// An Exploration is the job of one explore.
type Exploration struct {
	types.ExploreOptions
	host     Host
	job      *jobs.Job
	branches []*branch
	forkMS   float64
	resumed  bool     // an earlier process began it
	warnings []string // but for the branches' own

	emitting sync.Mutex // held during Events
}

// Start forks the branches of input that has passed Check, and begins its job. Run must follow.
func Start(ctx context.Context, host Host, store *jobs.Store, detached bool, candidates []types.Candidate,
	options types.ExploreOptions) (*Exploration, error) {
	options.MaxConcurrency = min(cmp.Or(options.MaxConcurrency, types.MaxChildren), len(candidates))
	e := &Exploration{ExploreOptions: options, host: host}
	var labels, names []string
	for _, c := range candidates {
		c.Timeout = min(cmp.Or(c.Timeout, options.Timeout, defaultBranchTimeout), types.LongestTimeout)
		e.add(c)
		labels = append(labels, c.Label)
	}
	about := types.Job{ID: registry.NewID(), Kind: types.ExploreJob, Detached: detached, Promote: e.Promote}
	var ttl time.Duration
	if !detached { // which may stand still for any time
		ttl = e.fallbackTTL()
	}
	forked, err := host.Fork(ctx, about.ID, labels, e.MaxConcurrency, ttl)
	if err != nil {
		return nil, err
	}
	for i, b := range e.branches {
		b.sandbox, b.Outcome.Name = forked.Sandboxes[i].Sandbox, forked.Sandboxes[i].Name
		names = append(names, b.Outcome.Name)
		about.Branches = append(about.Branches, types.JobBranch{
			Index:   i + 1,
			Name:    b.Outcome.Name,
			Label:   b.Label,
			Variant: jobs.Brief(b.Command),
			State:   types.BranchWaiting,
		})
	}
	if about.Sandbox, e.forkMS = forked.Parent, forked.DurationMS; forked.Warning != "" {
		e.warn("%s", forked.Warning)
	}
	e.job = store.New(about, host.Parent.Info().ID)
	if detached {
		err = e.job.Write(jobs.PlanName, e.plan())
	}
	// An attached one can do without its record, and says so at its end.
	if err = errors.Join(err, e.job.Begin()); err != nil && detached {
		e.removeBranches(true)
		return nil, errors.Join(err, e.job.Discard())
	}
	e.emit(types.ExploreEvent{Kind: "forked", ForkMS: e.forkMS, Branches: names, Job: about.ID})
	return e, nil
}

func (e *Exploration) add(c types.Candidate) *branch {
	b := &branch{e: e, Candidate: c}
	b.Outcome = types.Outcome{
		Index:        len(e.branches) + 1,
		Label:        c.Label,
		Variant:      c.Command,
		FilesChanged: []types.Change{},
	}
	e.branches = append(e.branches, b)
	return b
}

// Job returns the exploration's job.
func (e *Exploration) Job() *jobs.Job { return e.job }

// Run runs the branches, and ends the job. If ctx ends, every branch is removed.
func (e *Exploration) Run(ctx context.Context) (result *types.ExploreResult, _ error) {
	e.runAll(ctx)
	err := e.host.Within(ctx, func(ctx context.Context) (err error) {
		if result, err = e.conclude(ctx); err == nil {
			e.removeBranches(false)
		}
		return err
	})
	if err != nil && e.suspended() {
		return nil, ErrSuspended
	} else if err != nil {
		e.removeBranches(true)
	}
	e.end(result, err)
	return result, err
}

func (e *Exploration) suspended() bool { return e.job.Detached() && e.host.Closing() }

func (e *Exploration) removeBranches(keptToo bool) {
	for _, b := range e.branches {
		if keptToo || b.Outcome.Sandbox != b.sandbox {
			e.host.Remove(b.sandbox)
		}
	}
}

// fallbackTTL is a TTL that no branch of a live exploration reaches.
func (e *Exploration) fallbackTTL() time.Duration {
	var total, longest time.Duration
	for _, b := range e.branches {
		each := 2*b.Timeout + guestRequests*e.host.GuestTimeout
		total, longest = total+each, max(longest, each)
	}
	return total/time.Duration(e.MaxConcurrency) + longest
}

// runAll runs the branches in order, a limited number at a time. One that is canceled does not wait for its turn.
func (e *Exploration) runAll(ctx context.Context) {
	race, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var workers sync.WaitGroup
	defer workers.Wait()
	turns, ends := make([]chan struct{}, len(e.branches)), make(chan struct{}, len(e.branches))
	for i, b := range e.branches {
		turns[i] = make(chan struct{})
		workers.Go(func() {
			if b.run(ctx, race, turns[i]); e.FirstSuccess && b.Stage == finished && b.Outcome.OK && b.canWin() {
				stop(types.ErrSuperseded)
			}
			if b.Stage == finished && ctx.Err() == nil {
				b.emit(types.BranchFinished, new(b.Outcome))
			}
			<-turns[i]
			ends <- struct{}{}
		})
	}
	for i, turn := range turns {
		if i >= e.MaxConcurrency {
			<-ends
		}
		close(turn)
	}
}

func (e *Exploration) emit(event types.ExploreEvent) {
	if e.Events != nil {
		e.emitting.Lock()
		defer e.emitting.Unlock()
		e.Events(event)
	}
}

// warn may not be called while the branches run.
func (e *Exploration) warn(format string, args ...any) {
	e.warnings = append(e.warnings, fmt.Sprintf(format, args...))
}
