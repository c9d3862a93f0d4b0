package client

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// exploreCancelTimeout is how long the daemon has to remove the branches of a canceled exploration.
	exploreCancelTimeout = time.Minute
	// maxErrorLength, in characters, keeps a function's error within a frame.
	maxErrorLength = 16 << 10
)

// Candidate is one approach to try. Set either Command or Func.
type Candidate struct {
	Label   string
	Command string        // run with sh -c
	Env     []string      // KEY=VALUE, for Command and the score command
	Files   []File        // written to the branch first
	Edits   []Edit        // made next, in order
	Timeout time.Duration // default ExploreOptions.Timeout
	// Func runs in this process with the live branch, and its value becomes the outcome's, with its type intact.
	// Its context ends at the timeout, and Explore does not wait for it after that.
	Func func(ctx context.Context, branch *Sandbox) (value any, err error)
}

// ExploreOptions configure Explore. The zero value is valid. But for MaxConcurrency, each field means what it does
// in sandbox.ExploreOptions.
type ExploreOptions struct {
	Image    string // run each command in a fresh container from this image
	Registry RegistryOptions
	Env      []string
	Dir      string
	Timeout  time.Duration // for each body, and again for each scorer; default 2 minutes

	MaxConcurrency int  // how many branches run or are scored at once; default 4, and negative is all
	FirstSuccess   bool // stop the others once one passes

	ScoreCommand string // runs in each branch that is ok; its last line is the score
	// Score runs in this process instead, for each branch that ran, ok or not.
	Score     func(ctx context.Context, branch *Sandbox, outcome Outcome) (float64, error)
	RequireOK bool // only a branch that is ok, and has no Cause, can win
	AnyScore  bool // likewise, and even with a score of 0 or less

	Keep    string // the name, label or 1-based index of the branch to keep instead of the winner
	KeepAll bool
	Promote bool          // put the winner in the parent's place, after a checkpoint of the parent
	TTL     time.Duration // of the branches that are kept

	Events func(ExploreEvent) // calls do not overlap
	// Log opens a destination for a branch's whole "stdout", "stderr" or "patch". Explore closes them all.
	Log func(branch, stream string) (io.WriteCloser, error)
}

// ExploreResult is what Explore found.
type ExploreResult struct {
	types.ExploreResult
	// Sandbox is the winner; nil if there is none, or it was not kept. If Promoted, it is the parent itself.
	Sandbox *Sandbox `json:"-"`
}

// Explore forks one branch per candidate, runs each candidate once, and keeps the branch with the highest score
// above 0; among equals, the fastest. A candidate or scorer that fails or panics spoils only its own branch, and
// having no winner is not an error. If ctx ends, Explore returns once every branch is gone. If this process ends,
// the daemon removes them.
func (s *Sandbox) Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error) {
	request := exploreRequest(candidates, options)
	return withImage(ctx, s.client, &request.Image, &request.Registry, func() (_ *ExploreResult, err error) {
		functions, cancel := context.WithCancel(ctx)
		defer cancel()
		e := &exploration{
			ExploreOptions: options, client: s.client, candidates: candidates, ctx: functions,
			running: map[int]context.CancelFunc{}, logs: map[logName]*local.Log{},
		}
		with := streams{progress: options.Registry.Progress, other: e.handle, timeout: exploreCancelTimeout}
		if e.stream, err = open(ctx, s.client, wire.Explore, s.Name(), request, with); err != nil {
			return nil, err
		}
		result := new(ExploreResult)
		err = e.stream.wait(&result.ExploreResult)
		for _, log := range e.logs {
			log.Close(nil, e.warn)
		}
		if err != nil {
			return nil, err
		}
		for i := range result.Branches {
			e.restoreValue(&result.Branches[i])
		}
		if best := result.Best(); best != nil && best.Kept {
			result.Sandbox = s.client.Sandbox(best.Name)
		}
		result.Warnings = append(result.Warnings, e.warnings...)
		return result, nil
	})
}

func exploreRequest(candidates []Candidate, o ExploreOptions) wire.ExploreRequest {
	plain := make([]types.Candidate, len(candidates))
	for i, c := range candidates {
		plain[i] = types.Candidate{
			Label: c.Label, Command: c.Command, Env: c.Env, Files: c.Files, Edits: c.Edits, Timeout: c.Timeout,
		}
	}
	request := wire.NewExploreRequest(plain, types.ExploreOptions{
		Image: o.Image, Registry: o.Registry, Env: o.Env, Dir: o.Dir, Timeout: o.Timeout, TTL: o.TTL,
		MaxConcurrency: wire.Concurrency(o.MaxConcurrency), FirstSuccess: o.FirstSuccess,
		ScoreCommand: o.ScoreCommand, Keep: o.Keep, KeepAll: o.KeepAll, Promote: o.Promote,
		RequireOK: o.RequireOK, AnyScore: o.AnyScore,
	})
	request.ScoreCallback, request.Logs = o.Score != nil, o.Log != nil
	for i, c := range candidates {
		request.Candidates[i].Callback = c.Func != nil
	}
	return request
}

// An exploration is the client's side of one Explore. Its maps belong to the goroutine that receives.
type exploration struct {
	ExploreOptions
	client     *Client
	candidates []Candidate
	ctx        context.Context // ends with Explore
	stream     *stream

	running  map[int]context.CancelFunc // by callback
	logs     map[logName]*local.Log
	warnings []string
	values   sync.Map // what each function returned, by index; it never travels
}

func (e *exploration) handle(kind wire.Kind, payload []byte) (err error) {
	switch kind {
	case wire.KindEvent:
		var event ExploreEvent
		if err = decode(payload, &event); err == nil && e.Events != nil {
			e.restoreValue(event.Outcome)
			e.Events(event)
		}
	case wire.KindCallback:
		var callback wire.Callback
		if err = decode(payload, &callback); err == nil {
			ctx, cancel := context.WithCancel(e.ctx)
			e.running[callback.ID] = cancel
			go func() { defer cancel(); e.answer(ctx, callback) }()
		}
	case wire.KindAbandon:
		var abandon wire.Abandon
		if err = decode(payload, &abandon); err == nil && e.running[abandon.ID] != nil {
			e.running[abandon.ID]()
		}
	case wire.KindLog:
		line, data, _ := bytes.Cut(payload, []byte{'\n'})
		var header wire.LogHeader
		if err = decode(line, &header); err == nil && e.Log != nil {
			e.writeLog(header, data)
		}
	}
	return err
}

func (e *exploration) restoreValue(outcome *Outcome) {
	if outcome != nil && outcome.OK {
		outcome.Value, _ = e.values.Load(outcome.Index)
	}
}

// answer replies however the function ends.
func (e *exploration) answer(ctx context.Context, callback wire.Callback) {
	score, err := local.Call(ctx, func() (float64, error) { return e.run(ctx, callback) })
	reply := wire.Reply{ID: callback.ID, Score: score}
	if err = cmp.Or(err, local.CheckScore(score)); err != nil {
		reply.Score, reply.Error = 0, fmt.Sprintf("%.*s", maxErrorLength, cmp.Or(err.Error(), "the function failed"))
		reply.Traceback = fmt.Sprintf("%.*s", maxErrorLength, fault.TraceOf(err))
	} else if callback.Kind == wire.RunCandidate {
		value, _ := e.values.Load(callback.Index)
		_, reply.ExitCode = local.Unpack(value)
	}
	// A function that only noticed the cancellation must not count as a branch that ran and failed.
	if ctx.Err() == nil {
		_ = e.stream.frames.SendJSON(wire.KindReply, reply)
	}
}

func (e *exploration) run(ctx context.Context, callback wire.Callback) (float64, error) {
	branch, index := e.client.Sandbox(callback.Branch), callback.Index
	switch {
	case callback.Kind == wire.RunCandidate && index >= 1 && index <= len(e.candidates) &&
		e.candidates[index-1].Func != nil:
		value, err := e.candidates[index-1].Func(ctx, branch)
		e.values.Store(index, value)
		return 0, err
	case callback.Kind == wire.RunScorer && callback.Outcome != nil && e.Score != nil:
		e.restoreValue(callback.Outcome)
		return e.Score(ctx, branch, *callback.Outcome)
	}
	return 0, fault.New(fault.Incompatible, "the client has no %q function for candidate %d", callback.Kind, index)
}

type logName struct{ branch, stream string }

func (e *exploration) writeLog(header wire.LogHeader, data []byte) {
	name := logName{header.Branch, header.Stream}
	if e.logs[name] == nil {
		e.logs[name] = local.OpenLog(e.Log, name.branch, name.stream)
	}
	if _, _ = e.logs[name].Write(data); header.End {
		e.logs[name].Close(nil, e.warn)
		delete(e.logs, name)
	}
}

func (e *exploration) warn(format string, args ...any) {
	e.warnings = append(e.warnings, fmt.Sprintf(format, args...))
}
