package client

import (
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

const (
	// cancelTimeout is how long the daemon has to confirm that a canceled call has ended.
	cancelTimeout = 5 * time.Second
	inputBuffer   = 64 << 10
)

// A producer writes one input.
type producer func(io.Writer) error

// streams says what a call sends and receives besides its request and result. Any field may be zero.
type streams struct {
	inputs         []producer
	stdout, stderr io.Writer
	progress       func(Progress)
	other          func(kind wire.Kind, payload []byte) error
	timeout        time.Duration // default cancelTimeout
}

// A stream is an upgraded connection. Only one goroutine receives from it.
type stream struct {
	streams
	conn         net.Conn
	frames       *wire.Conn
	stopWatching func() bool
	lost         func(error) error
	phase        func(string)

	mu      sync.Mutex
	changed *sync.Cond
	credit  int   // how much input may be sent
	cause   error // why this side gave up
	ended   bool
}

// transfer makes a whole call on a stream. It does not return while an input is being read, unless ctx has ended.
func transfer[Request, Result any](ctx context.Context, c *Client, route wire.Call[Request, Result],
	name string, request Request, with streams) (result Result, _ error) {
	s, err := open(ctx, c, route, name, request, with)
	if err != nil {
		return result, typed(err)
	}
	sent := s.sendInputs()
	err = s.wait(&result)
	select {
	case <-sent:
	case <-ctx.Done():
	}
	return result, typed(err)
}

func open[Request, Result any](ctx context.Context, c *Client, route wire.Call[Request, Result],
	name string, request Request, with streams) (*stream, error) {
	body, err := encode(request)
	if err != nil {
		return nil, err
	}
	x, err := c.exchange(ctx, route.Route, name, nil)
	if err != nil {
		return nil, err
	}
	frames := wire.NewConn(x.reader, x.conn, wire.MaxResult)
	s := &stream{streams: with, conn: x.conn, frames: frames, credit: wire.Window}
	s.changed = sync.NewCond(&s.mu)
	s.lost = func(err error) error { return c.target.lost(ctx, err) }
	s.phase = func(name string) { phase.Begin(ctx, name) }
	// Until the request is whole there is nothing to cancel in good order.
	stop := context.AfterFunc(ctx, func() { x.conn.Close() })
	_ = s.frames.Send(wire.KindRequest, body)
	stop()
	s.stopWatching = context.AfterFunc(ctx, func() { s.abort(ctx.Err()) })
	if ctx.Err() != nil {
		s.abort(ctx.Err())
	}
	return s, nil
}

// abort asks the daemon to end the call. The call goes on receiving, to learn when that is done.
func (s *stream) abort(cause error) {
	s.mu.Lock()
	first := s.cause == nil && !s.ended
	if first {
		s.cause = cause
		s.changed.Broadcast()
	}
	s.mu.Unlock()
	if first {
		_ = s.conn.SetDeadline(time.Now().Add(cmp.Or(s.timeout, cancelTimeout)))
		_ = s.frames.Send(wire.KindCancel, nil)
	}
}

// sendInputs returns a channel that is closed when no input is being read any longer.
func (s *stream) sendInputs() <-chan struct{} {
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for _, produce := range s.inputs {
			refused := false
			err := produce(wire.ChunkWriter(func(chunk []byte) error {
				if refused = !s.takeCredit(len(chunk)) || s.frames.Send(wire.KindInput, chunk) != nil; refused {
					return io.ErrClosedPipe
				}
				return nil
			}))
			if refused {
				// The daemon's last frame, or the lack of one, says why.
				return
			} else if err != nil {
				s.abort(err)
				return
			}
			_ = s.frames.Send(wire.KindEnd, nil)
		}
	}()
	return sent
}

// takeCredit waits until size bytes of input may be sent. It returns false if the call is over.
func (s *stream) takeCredit(size int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.credit < size && s.cause == nil && !s.ended {
		s.changed.Wait()
	}
	s.credit -= size
	return s.cause == nil && !s.ended
}

// from sends what r gives as soon as it gives it.
func from(r io.Reader) producer {
	return func(w io.Writer) error {
		_, err := io.CopyBuffer(w, struct{ io.Reader }{r}, make([]byte, inputBuffer))
		return err
	}
}

// pack sends a host path as a tar archive.
func pack(path string) producer {
	return func(w io.Writer) error { return workspace.Pack(w, path) }
}

// wait receives to the end, and closes the stream.
func (s *stream) wait(result any) error {
	_, err := s.receive(wire.KindResult, result)
	return err
}

// receive handles frames until one of the wanted kind, or else the last, after which it closes the stream.
func (s *stream) receive(wanted wire.Kind, result any) (ended bool, _ error) {
	var lost error // output that could not be delivered
	for {
		kind, payload, err := s.frames.Receive()
		switch {
		case err != nil:
			if cause := s.close(); cause != nil {
				return true, cause
			}
			return true, s.lost(err)
		case kind == wire.KindFailure:
			return true, cmp.Or(s.close(), failure(payload, "a bad frame"))
		case kind == wire.KindResult:
			// A call that was canceled too late has had its effect, and the caller needs to know of it.
			_ = s.close()
			return true, cmp.Or(lost, decode(payload, result))
		case kind == wanted:
			return false, nil
		case lost == nil:
			if lost = s.handle(kind, payload); lost != nil {
				s.abort(lost)
			}
		}
	}
}

// handle ignores kinds that it does not know, which a later daemon may add.
func (s *stream) handle(kind wire.Kind, payload []byte) (err error) {
	switch {
	case kind == wire.KindOutput && s.stdout != nil:
		_, err = s.stdout.Write(payload)
	case kind == wire.KindStderr && s.stderr != nil:
		_, err = s.stderr.Write(payload)
	case kind == wire.KindAck && len(payload) == 4:
		s.mu.Lock()
		s.credit += int(binary.BigEndian.Uint32(payload))
		s.changed.Broadcast()
		s.mu.Unlock()
	case kind == wire.KindProgress && s.progress != nil:
		var progress Progress
		if err = decode(payload, &progress); err == nil {
			s.progress(progress)
		}
	case kind == wire.KindPhase:
		s.phase(string(payload))
	case s.other != nil:
		err = s.other(kind, payload)
	}
	return err
}

// close returns why this side gave up, if it did.
func (s *stream) close() error {
	s.stopWatching()
	s.conn.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	s.changed.Broadcast()
	return s.cause
}
