package daemon

import (
	"bytes"
	"context"
	"io"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// ackAfter is how much input is consumed before the client is told.
const ackAfter = wire.MaxChunk / 2

// An input holds what a client has sent and its call has yet to read: one or more parts, each ended by a frame.
// It has room for a whole window, so a client that keeps to the window never delays its own control frames.
type input struct {
	ctx         context.Context
	acknowledge func(count int)

	mu       sync.Mutex
	changed  *sync.Cond
	buffer   bytes.Buffer
	consumed int64   // the position of the buffer's start
	ends     []int64 // where each finished part ends
	unacked  int
}

func newInput(ctx context.Context, acknowledge func(int)) *input {
	in := &input{ctx: ctx, acknowledge: acknowledge}
	in.changed = sync.NewCond(&in.mu)
	context.AfterFunc(ctx, func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		in.changed.Broadcast()
	})
	return in
}

// add waits for room.
func (in *input) add(data []byte) error {
	if len(data) > wire.MaxChunk {
		return fault.New(fault.Invalid, "a frame of input can hold at most %d bytes", wire.MaxChunk)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	for in.buffer.Len()+len(data) > wire.Window {
		if in.ctx.Err() != nil {
			return context.Cause(in.ctx)
		}
		in.changed.Wait()
	}
	in.buffer.Write(data)
	in.changed.Broadcast()
	return nil
}

func (in *input) end() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.ends) == wire.MaxCopies {
		return fault.New(fault.Invalid, "a stream can have at most %d inputs", wire.MaxCopies)
	}
	in.ends = append(in.ends, in.consumed+int64(in.buffer.Len()))
	in.changed.Broadcast()
	return nil
}

// part reads one part, after skipping what is left of those before it. It gives io.EOF only if the client ended
// the part, so that a lost connection never passes for a whole file.
func (in *input) part(index int) io.Reader { return part{in, index} }

type part struct {
	*input
	index int
}

func (p part) Read(b []byte) (int, error) {
	for len(b) > 0 {
		n, skipped, ack, err := p.take(b)
		if ack > 0 {
			p.acknowledge(ack)
		}
		if !skipped {
			return n, err
		}
	}
	return 0, nil
}

// take waits for bytes of this part or an earlier one, and also says how many it is time to acknowledge.
func (p part) take(b []byte) (n int, skipped bool, ack int, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; ; p.changed.Wait() {
		if p.ctx.Err() != nil {
			return 0, false, 0, context.Cause(p.ctx)
		}
		if p.index < len(p.ends) && p.consumed >= p.ends[p.index] {
			return 0, false, 0, io.EOF
		}
		if p.buffer.Len() > 0 {
			break
		}
	}
	current := 0
	for current < len(p.ends) && p.consumed >= p.ends[current] {
		current++
	}
	if current < len(p.ends) {
		b = b[:min(int64(len(b)), p.ends[current]-p.consumed)]
	}
	n, _ = p.buffer.Read(b)
	p.consumed += int64(n)
	if p.unacked += n; p.unacked >= ackAfter {
		ack, p.unacked = p.unacked, 0
	}
	p.changed.Broadcast()
	return n, current < p.index, ack, nil
}
