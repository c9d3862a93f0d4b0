package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// maxReplyError is how many characters of a callback's error, and of its traceback, are kept.
const maxReplyError = 16 << 10

// prepareExplore completes a request's options, and returns its candidates.
func (c *call) prepareExplore(r *wire.ExploreRequest) (candidates []sandbox.Candidate, _ error) {
	r.Timeout, r.TTL = r.TimeoutMillis.Duration(), r.TTLMillis.Duration()
	for _, candidate := range r.Candidates {
		candidate.Timeout = candidate.TimeoutMillis.Duration()
		candidates = append(candidates, candidate.Candidate)
	}
	return candidates, c.prepareRegistry(r.Image, &r.Registry)
}

func explore(c *call, r wire.ExploreRequest) (sandbox.ExploreResult, error) {
	candidates, err := c.prepareExplore(&r)
	if err != nil {
		return sandbox.ExploreResult{}, err
	}
	client := &callbacks{stream: c.stream}
	if st := c.stream; st != nil {
		st.onControl(client.deliver)
		r.Events = func(event sandbox.ExploreEvent) { st.notify(wire.KindEvent, event) }
	} else if r.CallsBack() {
		return sandbox.ExploreResult{}, errNeedsStream("an explore with callbacks or logs")
	}
	if r.Logs {
		r.Log = c.stream.openLog
	}
	if r.ScoreCallback {
		r.Score = client.score
	}
	for i, candidate := range r.Candidates {
		if candidate.Callback {
			candidates[i].Func = func(ctx context.Context, branch *sandbox.Sandbox) (any, error) {
				return client.run(ctx, i+1, branch)
			}
		}
	}
	return value(c.box.Explore(c.ctx, candidates, r.ExploreOptions))
}

// callbacks runs functions in the client, any number at once.
type callbacks struct {
	stream  *stream
	last    atomic.Int64
	waiting sync.Map // by id, a channel with room for the one reply
}

func (c *callbacks) run(ctx context.Context, index int, branch *sandbox.Sandbox) (any, error) {
	reply, err := c.ask(ctx, wire.Callback{Kind: wire.RunCandidate, Index: index, Branch: branch.Name()})
	switch {
	case err != nil:
		return nil, err
	case reply.Value == nil:
		return local.Returned{ExitCode: reply.ExitCode}, nil
	case len(reply.Value) > wire.MaxValue:
		return nil, fmt.Errorf("the function's value is over %s as JSON", units.FormatSize(wire.MaxValue))
	}
	return local.Returned{Value: reply.Value, ExitCode: reply.ExitCode}, nil
}

func (c *callbacks) score(ctx context.Context, branch *sandbox.Sandbox, outcome sandbox.Outcome) (float64, error) {
	callback := wire.Callback{Kind: wire.RunScorer, Index: outcome.Index, Branch: branch.Name(), Outcome: &outcome}
	reply, err := c.ask(ctx, callback)
	return reply.Score, err
}

func (c *callbacks) ask(ctx context.Context, callback wire.Callback) (wire.Reply, error) {
	answer := make(chan wire.Reply, 1)
	callback.ID = int(c.last.Add(1))
	c.waiting.Store(callback.ID, answer)
	c.stream.notify(wire.KindCallback, callback)
	select {
	case reply := <-answer:
		if reply.Error != "" {
			err := fmt.Errorf("%.*s", maxReplyError, reply.Error)
			return wire.Reply{}, fault.WithTrace(err, fmt.Sprintf("%.*s", maxReplyError, reply.Traceback))
		}
		return reply, nil
	case <-ctx.Done():
		c.waiting.Delete(callback.ID)
		c.stream.notify(wire.KindAbandon, wire.Abandon{ID: callback.ID})
		return wire.Reply{}, context.Cause(ctx)
	}
}

func (c *callbacks) deliver(frame control) error {
	if frame.kind != wire.KindReply {
		return errUnexpected(frame.kind)
	}
	var reply wire.Reply
	if err := decode(frame.payload, &reply); err != nil {
		// A scorer that returned the wrong type spoils only its own branch.
		var addressed wire.Abandon
		if json.Unmarshal(frame.payload, &addressed) != nil || addressed.ID == 0 {
			return err
		}
		reply = wire.Reply{ID: addressed.ID, Error: err.Error()}
	}
	if answer, ok := c.waiting.LoadAndDelete(reply.ID); ok {
		answer.(chan wire.Reply) <- reply
	}
	return nil
}

// A branchLog sends one of a branch's logs. Its first frame is sent at once, so that an empty log exists too.
type branchLog struct {
	stream *stream
	header wire.LogHeader
}

func (st *stream) openLog(branch, name string) (io.WriteCloser, error) {
	log := &branchLog{st, wire.LogHeader{Branch: branch, Stream: name}}
	return log, log.send(nil)
}

func (l *branchLog) Write(p []byte) (int, error) { return wire.ChunkWriter(l.send).Write(p) }

func (l *branchLog) Close() error {
	l.header.End = true
	return l.send(nil)
}

func (l *branchLog) send(data []byte) error {
	header, err := json.Marshal(l.header)
	return errors.Join(err, l.stream.send(wire.KindLog, slices.Concat(header, []byte{'\n'}, data)))
}
