package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	defaultBranchTimeout = 2 * time.Minute
	// branchOverhead is what the TTL backstop allows each branch besides its body and its scorer.
	branchOverhead = 4 * guestPatience
)

// Candidate is one approach to try. Set either Command or Func.
type Candidate struct {
	Label   string        `json:"label,omitempty"`
	Command string        `json:"command,omitempty"` // run with sh -c
	Env     []string      `json:"env,omitempty"`     // KEY=VALUE, for Command and the score command
	Files   []File        `json:"files,omitempty"`   // written to the branch first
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
	// FirstSuccess stops the other branches once one is ok and scores above 0.
	FirstSuccess bool `json:"first_success,omitempty"`

	// ScoreCommand runs in each branch that is ok. The last line that it prints is the score.
	ScoreCommand string `json:"score_command,omitempty"`
	// Score is called instead for each branch that ran, ok or not. With neither, ok scores 1 and the rest 0.
	Score func(ctx context.Context, branch *Sandbox, outcome Outcome) (float64, error) `json:"-"`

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
	Branches []string `json:"branches,omitempty"` // with forked, in the candidates' order
	Index    int      `json:"index,omitempty"`    // 1-based
	Branch   string   `json:"branch,omitempty"`
	Outcome  *Outcome `json:"outcome,omitempty"` // with finished
}

func (c Candidate) check() error {
	if (strings.TrimSpace(c.Command) == "") == (c.Func == nil) {
		return fault.New(fault.Invalid, "it needs either a command or a function")
	}
	if slices.ContainsFunc(c.Files, func(f File) bool { return f.Path == "" }) {
		return fault.New(fault.Invalid, "one of its files has no path")
	}
	command := Shell(c.Command)
	command.Env, command.Timeout = c.Env, c.Timeout
	return cmp.Or(checkLabel(c.Label), command.check())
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
		if err := c.check(); err != nil {
			return fmt.Errorf("variant %d: %w", i+1, err)
		}
	}
	shared := Shell(o.ScoreCommand)
	shared.Env, shared.Dir, shared.Timeout = o.Env, o.Dir, o.Timeout
	return cmp.Or(shared.check(), checkDuration("TTL", o.TTL))
}

// An exploration is one call of Explore.
type exploration struct {
	ExploreOptions
	parent   *Sandbox
	image    *fetched
	branches []*branch

	mu       sync.Mutex // guards warnings, and is held during Events
	warnings []string
}

// Explore forks one branch per candidate, all from the same instant, runs each candidate once, and keeps the
// branch with the highest score above 0; among equals, the one whose body took least time. A candidate or scorer
// that fails spoils only its own branch, and having no winner is not an error.
//
// If Explore fails, or ctx ends, every branch is gone when it returns. If the process ends, the next Open
// removes them.
func (s *Sandbox) Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error) {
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
		e.branches[i].sandbox, e.branches[i].outcome.Name, names[i] = child.Sandbox, child.Name, child.Name
	}
	defer func() {
		for _, b := range e.branches {
			if err != nil || b.outcome.Sandbox != b.sandbox {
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

var errSuperseded = fault.New(fault.Canceled, "stopped, since another branch passed first")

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
					stop(errSuperseded)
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
