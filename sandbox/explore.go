package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	defaultBranchTimeout = 2 * time.Minute
	// branchOverhead is what the TTL backstop allows each branch besides its body and its scorer.
	branchOverhead = 4 * guestPatience
)

func checkCandidate(c Candidate) error {
	if (strings.TrimSpace(c.Command) == "") == (c.Func == nil) {
		return fault.New(fault.Invalid, "it needs either a command or a function")
	}
	if slices.ContainsFunc(c.Files, func(f File) bool { return f.Path == "" }) {
		return fault.New(fault.Invalid, "one of its files has no path")
	}
	command := Shell(c.Command)
	command.Env, command.Timeout = c.Env, c.Timeout
	return cmp.Or(checkLabel(c.Label), checkCommand(command))
}

func checkExplore(candidates []Candidate, o ExploreOptions) error {
	switch {
	case len(candidates) < 2 || len(candidates) > maxChildren:
		return fault.New(fault.Invalid, "explore needs from 2 to %d variants, and was given %d", maxChildren, len(candidates))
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
	shared := Shell(o.ScoreCommand)
	shared.Env, shared.Dir, shared.Timeout = o.Env, o.Dir, o.Timeout
	return cmp.Or(checkCommand(shared), checkDuration("TTL", o.TTL))
}

// An exploration is one call of Explore.
type exploration struct {
	ExploreOptions
	parent   *sandbox
	image    *fetched
	branches []*branch

	mu       sync.Mutex // guards warnings, and is held during Events
	warnings []string
}

func (s *sandbox) Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error) {
	if err := checkExplore(candidates, options); err != nil {
		return nil, err
	}
	options.MaxConcurrency = min(cmp.Or(options.MaxConcurrency, maxChildren), len(candidates))
	e := &exploration{ExploreOptions: options, parent: s}
	for i, c := range candidates {
		c.Timeout = min(cmp.Or(c.Timeout, options.Timeout, defaultBranchTimeout), longestTimeout)
		e.branches = append(e.branches, &branch{e: e, Candidate: c, outcome: Outcome{
			Index: i + 1, Label: c.Label, Variant: c.Command, FilesChanged: []Change{},
		}})
	}
	return within(ctx, s.m, e.explore)
}

func (e *exploration) explore(ctx context.Context) (_ *ExploreResult, err error) {
	parent, m := e.parent, e.parent.m
	if e.Image != "" {
		img, err := m.fetch(ctx, e.Image, e.Registry)
		if err != nil {
			return nil, err
		}
		defer img.unpin()
		e.image = &img
	}
	forked, err := parent.fork(ctx, forkPlan{
		names: branchNames(parent.Name(), len(e.branches), time.Now()),
		awake: e.MaxConcurrency, ttl: e.backstop(), branches: true,
	})
	if err != nil {
		return nil, err
	}
	names := make([]string, len(e.branches))
	for i, child := range forked.Sandboxes {
		e.branches[i].sandbox, e.branches[i].outcome.Name, names[i] = types.Implementation(child.Sandbox).(*sandbox), child.Name, child.Name
	}
	defer func() {
		for _, b := range e.branches {
			if err != nil || b.outcome.Sandbox != b.sandbox.handle {
				m.reap(b.sandbox)
			}
		}
	}()
	if forked.Warning != "" {
		e.warn("%s", forked.Warning)
	}
	e.emit(ExploreEvent{Kind: "forked", ForkMS: forked.DurationMS, Branches: names})
	e.runAll(ctx)
	return e.conclude(ctx, &ExploreResult{Parent: forked.Parent, ForkMS: forked.DurationMS})
}

// backstop is a TTL that no branch of a live exploration reaches.
func (e *exploration) backstop() time.Duration {
	var total, longest time.Duration
	for _, b := range e.branches {
		each := 2*b.Timeout + branchOverhead
		total, longest = total+each, max(longest, each)
	}
	return total/time.Duration(e.MaxConcurrency) + longest
}

// runAll runs the branches in order, a limited number at a time.
func (e *exploration) runAll(ctx context.Context) {
	race, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	queue := make(chan *branch, len(e.branches))
	for _, b := range e.branches {
		queue <- b
	}
	close(queue)
	var workers sync.WaitGroup
	for range e.MaxConcurrency {
		workers.Go(func() {
			for b := range queue {
				if ctx.Err() != nil {
					return
				}
				b.run(ctx, race)
				if e.FirstSuccess && b.outcome.OK && b.outcome.Score > 0 {
					stop(types.ErrSuperseded)
				}
				outcome := b.outcome
				b.emit("finished", &outcome)
			}
		})
	}
	workers.Wait()
}

func (e *exploration) emit(event ExploreEvent) {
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
