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

// guestRequests is how many times a branch waits for its guest, besides in its body and its scorer.
const guestRequests = 4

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
	return check(candidates, o, types.MaxChildren)
}

func check(candidates []types.Candidate, o types.ExploreOptions, most int) error {
	switch {
	case len(candidates) < 1 || len(candidates) > most:
		return fault.New(fault.Invalid, "explore needs from 1 to %d variants, and was given %d", most, len(candidates))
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
	return cmp.Or(refuseFunctions(candidates, o), Check(candidates, o))
}

func refuseFunctions(candidates []types.Candidate, o types.ExploreOptions) error {
	isFunc := func(c types.Candidate) bool { return c.Func != nil }
	if slices.ContainsFunc(candidates, isFunc) || o.Score != nil || o.Events != nil || o.Log != nil {
		return types.ErrDetachedFunction
	}
	return nil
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
	loss     string   // why a delegated one is lost

	emitting sync.Mutex // held during Events
}

// Start forks the branches of input that has passed Check, and begins its job. Run must follow.
func Start(ctx context.Context, host Host, store *jobs.Store, detached bool, candidates []types.Candidate,
	options types.ExploreOptions) (*Exploration, error) {
	e := newExploration(host, candidates, options)
	var labels, names []string
	for _, c := range candidates {
		labels = append(labels, c.Label)
	}
	about := e.describe(detached)
	var ttl time.Duration
	if !detached { // which may stand still for any time
		ttl = e.fallbackTTL()
	}
	forked, err := host.Fork(ctx, about.ID, labels, e.MaxConcurrency, ttl)
	if err != nil {
		return nil, err
	}
	for i, b := range e.branches {
		b.sandbox, names = forked.Sandboxes[i].Sandbox, append(names, forked.Sandboxes[i].Name)
	}
	e.name(&about, forked.Parent, names)
	if e.forkMS = forked.DurationMS; forked.Warning != "" {
		e.warn("%s", forked.Warning)
	}
	// An attached one can do without its record, and says so at its end.
	if err := e.begin(store, about); err != nil && detached {
		e.removeBranches(true)
		return nil, errors.Join(err, e.job.Discard())
	}
	e.emit(types.ExploreEvent{Kind: "forked", ForkMS: e.forkMS, Branches: names, Job: about.ID})
	return e, nil
}

func newExploration(host Host, candidates []types.Candidate, options types.ExploreOptions) *Exploration {
	options.MaxConcurrency = min(cmp.Or(options.MaxConcurrency, types.MaxChildren), len(candidates))
	e := &Exploration{ExploreOptions: options, host: host}
	for _, c := range candidates {
		c.Timeout = min(cmp.Or(c.Timeout, options.Timeout, types.DefaultBranchTimeout), types.LongestTimeout)
		e.add(c)
	}
	return e
}

func (e *Exploration) describe(detached bool) types.Job {
	return types.Job{ID: registry.NewID(), Kind: types.ExploreJob, Detached: detached, Promote: e.Promote}
}

// name gives the branches their names, and lists them in the job's description.
func (e *Exploration) name(about *types.Job, parent string, names []string) {
	about.Sandbox = parent
	for i, b := range e.branches {
		b.Outcome.Name = names[i]
		about.Branches = append(about.Branches, types.JobBranch{
			Index: i + 1, Name: names[i], Label: b.Label, Variant: jobs.Brief(b.Command), State: types.BranchWaiting,
		})
	}
}

func (e *Exploration) begin(store *jobs.Store, about types.Job) (err error) {
	if e.job = store.New(about, e.host.Parent.Info().ID); about.Detached {
		err = e.job.Write(jobs.PlanName, e.plan())
	}
	return errors.Join(err, e.job.Begin())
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
func (e *Exploration) Run(ctx context.Context) (*types.ExploreResult, error) {
	e.runAll(ctx)
	return e.finish(ctx)
}

func (e *Exploration) finish(ctx context.Context) (result *types.ExploreResult, _ error) {
	err := e.host.Within(ctx, func(ctx context.Context) (err error) {
		if result, err = e.conclude(ctx); err == nil {
			e.removeBranches(false)
		}
		return err
	})
	if err != nil && e.suspended() {
		return nil, ErrSuspended
	} else if err != nil {
		e.abandon(err)
		return nil, err
	}
	e.end(result, nil)
	return result, nil
}

func (e *Exploration) abandon(why error) {
	e.removeBranches(true)
	e.end(nil, why)
}

func (e *Exploration) suspended() bool { return e.job.Detached() && e.host.Closing() }

func (e *Exploration) removeBranches(keptToo bool) {
	for _, b := range e.branches {
		if b.sandbox != nil && (keptToo || b.Outcome.Sandbox != b.sandbox) {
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
			if b.run(ctx, race, turns[i]); e.FirstSuccess && b.Stage == finished && b.standing().Passed {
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
