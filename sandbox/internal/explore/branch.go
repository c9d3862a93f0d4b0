package explore

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

// A stage is how far a branch has come. The numbers are stored.
type stage int

const (
	waiting  stage = iota
	planned        // its edits have become files
	prepared       // its body may have started
	ran            // its body has ended
	examined       // its changes are known, and its scorer may have started
	finished
)

// progress is all that a branch's steps change. A detached exploration stores it after each.
type progress struct {
	Stage     stage         `json:"stage"`
	Outcome   types.Outcome `json:"outcome"`
	Warnings  []string      `json:"warnings,omitempty"`
	Edited    []types.File  `json:"edited,omitempty"`    // all that it has to write
	Container string        `json:"container,omitempty"` // where its commands run
	Harm      Harm          `json:"harm"`                // as last examined

	Ran          bool `json:"ran,omitempty"`       // its body started
	CutShort     bool `json:"cut_short,omitempty"` // from outside, so it is not scored
	Scored       bool `json:"scored,omitempty"`
	ScorerFailed bool `json:"scorer_failed,omitempty"`
	Stopped      bool `json:"stopped,omitempty"` // it lost its memory after it had finished

	// Of a delegated one.
	ForkMS    float64 `json:"fork_ms,omitempty"`
	SandboxID string  `json:"sandbox_id,omitempty"` // once it has been delivered
}

// A branch is one candidate with its sandbox. Only its worker touches it until all have run.
type branch struct {
	types.Candidate
	progress
	e           *Exploration
	sandbox     *types.Sandbox
	interrupted stage // where an earlier process left it
}

func (b *branch) command() *jobs.Command { return b.e.job.Command(b.Outcome.Index - 1) }

func (b *branch) warn(format string, args ...any) {
	b.Warnings = append(b.Warnings, fmt.Sprintf(format, args...))
}

// announce shows a new state in the job.
func (b *branch) announce(state string) {
	b.e.job.Update(func(j *types.Job) {
		shown := &j.Branches[b.Outcome.Index-1]
		if shown.State, shown.Node = state, b.Outcome.Node; state == types.BranchFinished {
			shown.Verdict, shown.Finished = types.Verdict(b.Outcome), cmp.Or(shown.Finished, time.Now())
		} else {
			shown.Started = cmp.Or(shown.Started, time.Now())
		}
	})
}

func (b *branch) emit(kind string, outcome *types.Outcome) {
	b.e.emit(types.ExploreEvent{Kind: kind, Index: b.Outcome.Index, Branch: b.Outcome.Name, Outcome: outcome})
}

// fail adds to the outcome's error.
func (b *branch) fail(err error) {
	if b.Outcome.Error != "" {
		b.Outcome.Error += "; "
	}
	b.Outcome.Error += err.Error()
	b.Outcome.Traceback += fault.TraceOf(err)
}

// abort fails a branch for a reason that is not its own.
func (b *branch) abort(cause string, err error) {
	b.fail(err)
	b.Outcome.OK, b.Outcome.Score, b.Outcome.Cause, b.CutShort = false, 0, cause, true
}

// run fills in the outcome, from its turn on. The body also stops when race ends. If the host closes meanwhile, the
// step under way is undone, and is done again after a restart.
func (b *branch) run(ctx, race context.Context, turn <-chan struct{}) {
	race, stop := b.cancelable(race)
	defer stop()
	if b.e.resumed {
		b.survive(ctx)
	}
	if b.Stage == waiting {
		select {
		case <-turn:
		case <-race.Done():
		}
	}
	for b.Stage != finished && !b.e.suspended() {
		before := b.progress
		if b.Stage = b.step(ctx, race); b.e.suspended() {
			b.progress = before
		} else if b.Stage != finished {
			b.store()
		}
	}
	if b.Stage == finished {
		b.command().Close()
		if b.e.job.Detached() {
			_ = b.e.host.Sync(ctx, b.sandbox) // if not, a crash costs it more
		}
		b.store()
		b.announce(types.BranchFinished)
	}
}

// cancelable returns a context that also ends when the branch or its job is canceled.
func (b *branch) cancelable(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	if b.command().Context().Err() != nil {
		cancel(jobs.ErrCanceled)
	}
	stop := context.AfterFunc(b.command().Context(), func() { cancel(jobs.ErrCanceled) })
	return ctx, func() { stop(); cancel(nil) }
}

func (b *branch) store() {
	if !b.e.job.Detached() {
		return
	}
	err := b.e.job.Write(b.progressName(), b.progress)
	if !b.e.job.Delegated() { // whose record is long, and can be made again from its branches' progress
		err = errors.Join(err, b.e.job.Save())
	}
	if err != nil {
		b.warn("the progress of %s could not be stored: %v", b.Outcome.Name, err)
	}
}

// step returns the next stage.
func (b *branch) step(ctx, race context.Context) (next stage) {
	defer fault.Recover(func(err error) {
		b.abort(Crashed, err)
		next = finished
	})
	switch b.Stage {
	case waiting, planned:
		if err := b.prepare(race); err != nil {
			if b.fail(fault.Explain(race, err)); race.Err() == nil {
				b.Outcome.Cause = NotStarted
			} else if !errors.Is(context.Cause(race), types.ErrSuperseded) {
				b.Outcome.Cause = Canceled
			}
			return finished
		}
		if b.Stage == waiting && len(b.Edits) > 0 {
			return planned
		}
		b.Ran = true
		return prepared
	case prepared:
		b.runBody(race)
		return ran
	case ran:
		if ctx.Err() != nil {
			return finished
		}
		if !b.CutShort {
			b.examine(ctx)
		}
		// Before the scorer, whose own traces are not the candidate's.
		if b.collectChanges(ctx); !b.CutShort && !b.Harm.Fatal {
			return examined
		}
	case examined:
		ctx, stop := b.cancelable(ctx)
		defer stop()
		if b.score(ctx); errors.Is(context.Cause(ctx), jobs.ErrCanceled) && !b.Scored && b.ScorerFailed {
			b.Outcome.Error, b.ScorerFailed = "", false
			b.abort(Canceled, jobs.ErrCanceled)
		}
	case finished:
	}
	return finished
}

// prepare stops after the edits have been worked out, if there are any, since they cannot be made twice.
func (b *branch) prepare(ctx context.Context) (err error) {
	if err := fault.Cause(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, b.e.host.GuestTimeout, types.ErrNoAnswer)
	defer cancel()
	files := b.Edited
	if b.Stage == waiting {
		b.announce(types.BranchRunning)
		b.emit("started", nil)
		if err := b.sandbox.Resume(ctx); err != nil {
			return err
		}
		if files = b.Files; len(b.Edits) > 0 {
			b.Edited, err = local.Edit(ctx, b.sandbox.ReadFile, b.Files, b.Edits)
			return err
		}
	}
	if start := b.e.host.StartContainer; start != nil {
		if b.Container, err = start(ctx, b.sandbox); err != nil {
			return fmt.Errorf("start a container: %w", err)
		}
	}
	for _, file := range files {
		if err := b.sandbox.WriteFile(ctx, file.Path, bytes.NewReader(file.Data), file.Mode); err != nil {
			return fmt.Errorf("write %s: %w", termtext.Name(file.Path), err)
		}
	}
	b.Edited = nil
	return nil
}
