// Package explore runs candidates in the forks of a sandbox, scores them, and decides which to keep.
package explore

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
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

	// Fork makes branches that track their changes. Those after the first awake stay paused.
	Fork func(ctx context.Context, count, awake int, ttl time.Duration) (*types.ForkResult, error)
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
	return cmp.Or(history.CheckLabel(c.Label), types.CheckCommand(command))
}

// Check refuses what Run cannot do.
func Check(candidates []types.Candidate, o types.ExploreOptions) error {
	switch {
	case len(candidates) < 2 || len(candidates) > types.MaxChildren:
		return fault.New(fault.Invalid, "explore needs from 2 to %d variants, and was given %d",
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

// An exploration is one call of Explore.
type exploration struct {
	types.ExploreOptions
	host     Host
	branches []*branch

	mu       sync.Mutex // guards warnings, and is held during Events
	warnings []string
}

// Run does the work of Sandbox.Explore, with input that has passed Check.
func Run(ctx context.Context, host Host, candidates []types.Candidate,
	options types.ExploreOptions) (_ *types.ExploreResult, err error) {
	options.MaxConcurrency = min(cmp.Or(options.MaxConcurrency, types.MaxChildren), len(candidates))
	e := &exploration{ExploreOptions: options, host: host}
	for i, c := range candidates {
		c.Timeout = min(cmp.Or(c.Timeout, options.Timeout, defaultBranchTimeout), types.LongestTimeout)
		e.branches = append(e.branches, &branch{e: e, Candidate: c, outcome: types.Outcome{
			Index: i + 1, Label: c.Label, Variant: c.Command, FilesChanged: []types.Change{},
		}})
	}
	forked, err := host.Fork(ctx, len(candidates), e.MaxConcurrency, e.fallbackTTL())
	if err != nil {
		return nil, err
	}
	names := make([]string, len(e.branches))
	for i, child := range forked.Sandboxes {
		e.branches[i].sandbox, e.branches[i].outcome.Name, names[i] = child.Sandbox, child.Name, child.Name
	}
	defer func() {
		for _, b := range e.branches {
			if err != nil || b.outcome.Sandbox != b.sandbox {
				host.Remove(b.sandbox)
			}
		}
	}()
	if forked.Warning != "" {
		e.warn("%s", forked.Warning)
	}
	e.emit(types.ExploreEvent{Kind: "forked", ForkMS: forked.DurationMS, Branches: names})
	e.runAll(ctx)
	return e.conclude(ctx, &types.ExploreResult{Parent: forked.Parent, ForkMS: forked.DurationMS})
}

// fallbackTTL is a TTL that no branch of a live exploration reaches.
func (e *exploration) fallbackTTL() time.Duration {
	var total, longest time.Duration
	for _, b := range e.branches {
		each := 2*b.Timeout + guestRequests*e.host.GuestTimeout
		total, longest = total+each, max(longest, each)
	}
	return total/time.Duration(e.MaxConcurrency) + longest
}

// runAll runs the branches in order, a limited number at a time.
func (e *exploration) runAll(ctx context.Context) {
	race, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var workers errgroup.Group
	workers.SetLimit(e.MaxConcurrency)
	for _, b := range e.branches {
		workers.Go(func() error {
			if ctx.Err() == nil {
				b.run(ctx, race)
				if e.FirstSuccess && b.outcome.OK && b.canWin() {
					stop(types.ErrSuperseded)
				}
				b.emit("finished", new(b.outcome))
			}
			return nil
		})
	}
	_ = workers.Wait() // a branch's failure is in its outcome
}

func (e *exploration) emit(event types.ExploreEvent) {
	if e.Events != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.Events(event)
	}
}

func (e *exploration) warn(format string, args ...any) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.warnings = append(e.warnings, fmt.Sprintf(format, args...))
}

// conclude picks the winner, and marks the branches that stay by setting their outcomes' Sandbox.
func (e *exploration) conclude(ctx context.Context, result *types.ExploreResult) (*types.ExploreResult, error) {
	if err := fault.Cause(ctx); err != nil {
		return nil, err
	}
	ranked := rank(e.branches)
	var winner *branch
	if ranked[0].canWin() {
		winner = ranked[0]
	}
	promoting := e.Promote && winner != nil
	for _, b := range e.toKeep(winner) {
		if b != winner || !promoting {
			b.keep(ctx)
		}
	}
	// Promotion comes last, since nothing can take it back.
	if promoting {
		if checkpoint, err := e.host.Promote(ctx, winner.sandbox); err != nil {
			e.warn("%s was not promoted: %v", winner.outcome.Name, err)
			winner.keep(ctx)
		} else {
			result.Promoted, result.Checkpoint = true, checkpoint
			winner.outcome.Name, winner.outcome.Sandbox, winner.outcome.Kept = e.host.Parent.Name(), e.host.Parent, true
		}
	}
	if err := fault.Cause(ctx); err != nil && !result.Promoted {
		return nil, err
	}
	e.doubt(winner)
	for _, b := range ranked {
		result.Branches = append(result.Branches, b.outcome)
	}
	if winner != nil {
		result.Winner = new(winner.outcome.Name)
	}
	result.Warnings = append([]string{}, e.warnings...)
	return result, nil
}

func (e *exploration) toKeep(winner *branch) []*branch {
	switch {
	case e.KeepAll:
		return e.branches
	case e.Keep == "" && winner == nil:
		return nil
	case e.Keep == "":
		return []*branch{winner}
	}
	for _, key := range []func(types.Outcome) string{
		func(o types.Outcome) string { return o.Name },
		func(o types.Outcome) string { return o.Label },
		func(o types.Outcome) string { return strconv.Itoa(o.Index) },
	} {
		matches := slices.DeleteFunc(slices.Clone(e.branches), func(b *branch) bool { return key(b.outcome) != e.Keep })
		if len(matches) > 0 {
			return matches
		}
	}
	var names []string
	for _, b := range e.branches {
		names = append(names, b.outcome.Name)
	}
	e.warn("no branch has the name, label or index %q, so all were kept: %s", e.Keep, strings.Join(names, ", "))
	return e.branches
}

// keep makes a branch a sandbox like any other.
func (b *branch) keep(ctx context.Context) {
	expires := b.e.host.Parent.Info().Expires
	if b.e.TTL != 0 {
		expires = time.Now().Add(b.e.TTL)
	} else if !expires.IsZero() && !time.Now().Before(expires) {
		b.e.warn("the parent's TTL has run out, and %s goes with it", b.outcome.Name)
	}
	if err := b.e.host.Keep(ctx, b.sandbox, expires); err != nil {
		b.e.warn("%s could not be kept: %v", b.outcome.Name, err)
		return
	}
	b.outcome.Name, b.outcome.Sandbox, b.outcome.Kept = b.sandbox.Name(), b.sandbox, true
}
