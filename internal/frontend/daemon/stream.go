package daemon

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

const (
	// pingInterval bounds how long a dead client goes unnoticed when unread input hides the end of its connection.
	pingInterval = 2 * time.Second
	// drainTimeout is how long a frame may wait for its client once the call is being ended.
	drainTimeout = 2 * time.Second
	// pendingControls is how many signals, resizes or replies can wait for a call to take them.
	pendingControls = 8
)

var (
	errClientGone = fault.New(fault.Canceled, "the client has gone")
	errCanceled   = fault.New(fault.Canceled, "the client canceled the call")
)

// A stream is the upgraded connection of one call. Its own goroutine reads it, so that a cancellation or a dead
// client is noticed whatever the call is waiting for.
type stream struct {
	conn     net.Conn
	frames   *wire.Conn
	input    *input
	controls chan control // never closed

	ctx      context.Context
	cancel   context.CancelCauseFunc
	stopping context.Context
	ending   atomic.Bool
}

// A control is a frame that the call itself interprets.
type control struct {
	kind    wire.Kind
	payload []byte
}

func (s *server) serveStream(w http.ResponseWriter, r *http.Request, route *wire.Route, run runner) error {
	if r.ContentLength != 0 {
		err := fault.New(fault.Invalid, "a stream's request goes in its first frame, not in the body")
		s.respond(w, http.StatusBadRequest, wire.Fail(err))
		return err
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	defer conn.Close()

	// Manager.Close waits for most calls, so a stop must first free them from their clients. Commands it saves.
	lifetime := s.stopping
	if route == wire.Exec.Route {
		lifetime = s.open
	}
	st := &stream{
		conn: conn, frames: wire.NewConn(buffered.Reader, conn, wire.MaxRequest),
		controls: make(chan control, pendingControls), stopping: s.stopping,
	}
	st.ctx, st.cancel = context.WithCancelCause(lifetime)
	defer st.cancel(nil)
	st.input = newInput(st.ctx, st.acknowledge)
	defer context.AfterFunc(st.ctx, st.limitWrites)()
	defer context.AfterFunc(s.stopping, st.limitWrites)()

	request, err := st.begin(s.timeout)
	received := make(chan struct{})
	go func() { defer close(received); st.receive() }()
	var result any
	if err == nil {
		go st.ping()
		ctx, stop := sendPhases(st.ctx, r, func(name string) { _ = st.send(wire.KindPhase, []byte(name)) })
		result, err = run(&call{ctx: ctx, name: r.PathValue("name"), stream: st}, request)
		stop()
	}
	err = st.finish(result, err)
	// Closing with input unread would reset the connection, and could take the last frame with it.
	st.cancel(nil)
	_ = conn.SetReadDeadline(time.Now().Add(drainTimeout))
	<-received
	return err
}

// begin accepts the upgrade, and returns the request.
func (st *stream) begin(timeout time.Duration) ([]byte, error) {
	_ = st.conn.SetReadDeadline(time.Now().Add(timeout))
	defer func() { _ = st.conn.SetReadDeadline(time.Time{}) }()
	_, _ = fmt.Fprintf(st.conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n"+
		"%s: %s\r\n\r\n", wire.Protocol, wire.VersionHeader, version.String())
	switch kind, payload, err := st.frames.Receive(); {
	case fault.CodeOf(err) == fault.Exhausted:
		return nil, err
	case err != nil || kind != wire.KindRequest:
		return nil, fault.New(fault.Invalid, "a stream must begin with its request, in a frame of kind %c",
			wire.KindRequest)
	default:
		return bytes.Clone(payload), nil
	}
}

// receive reads until the connection ends. It discards what arrives after the call has.
func (st *stream) receive() {
	for {
		kind, payload, err := st.frames.Receive()
		if fault.CodeOf(err) == fault.Exhausted {
			st.cancel(err)
			_, _ = io.Copy(io.Discard, st.conn)
		}
		if err != nil {
			st.cancel(errClientGone)
			return
		}
		if st.ctx.Err() == nil {
			if err := st.dispatch(kind, payload); err != nil {
				st.cancel(err)
			}
		}
	}
}

func (st *stream) dispatch(kind wire.Kind, payload []byte) error {
	switch kind {
	case wire.KindInput:
		return st.input.add(payload)
	case wire.KindEnd:
		return st.input.end()
	case wire.KindCancel:
		return errCanceled
	case wire.KindSignal, wire.KindResize, wire.KindReply:
		select {
		case st.controls <- control{kind, bytes.Clone(payload)}:
		case <-st.ctx.Done():
		}
		return nil
	}
	return errUnexpected(kind)
}

func errUnexpected(kind wire.Kind) error {
	return fault.New(fault.Invalid, "a frame of kind %q has no meaning here", rune(kind))
}

// onControl passes control frames to take until the call ends. An error ends the call.
func (st *stream) onControl(take func(control) error) {
	go func() {
		for {
			select {
			case <-st.ctx.Done():
				return
			case frame := <-st.controls:
				if err := take(frame); err != nil {
					st.cancel(err)
				}
			}
		}
	}()
}

func (st *stream) ping() {
	for {
		select {
		case <-st.ctx.Done():
			return
		case <-time.After(pingInterval):
			st.acknowledge(0)
		}
	}
}

func (st *stream) acknowledge(count int) {
	_ = st.send(wire.KindAck, binary.BigEndian.AppendUint32(nil, uint32(count)))
}

// limitWrites keeps a client that does not read from holding up the end of the call.
func (st *stream) limitWrites() {
	st.ending.Store(true)
	_ = st.conn.SetWriteDeadline(time.Now().Add(drainTimeout))
}

// send waits for the client to read, and ends the call if it never will.
func (st *stream) send(kind wire.Kind, payload []byte) error {
	if st.ending.Load() {
		// Pings must not keep putting off the deadline of a frame that is stuck.
		if kind == wire.KindAck {
			return nil
		}
		st.limitWrites()
	}
	if st.frames.Send(kind, payload) == nil {
		return nil
	}
	// During a stop, a client that was too slow has not asked for its command to be killed.
	if st.stopping.Err() == nil {
		st.cancel(errClientGone)
	}
	return errClientGone
}

// notify sends a frame that the call can do without.
func (st *stream) notify(kind wire.Kind, value any) {
	if payload, err := json.Marshal(value); err == nil {
		_ = st.send(kind, payload)
	}
}

func (st *stream) output(kind wire.Kind) io.Writer {
	return wire.ChunkWriter(func(chunk []byte) error { return st.send(kind, chunk) })
}

// finish sends the last frame, and returns the error that it held.
func (st *stream) finish(result any, err error) error {
	var payload []byte
	kind := wire.KindResult
	if err == nil {
		payload, err = json.Marshal(result)
	}
	if err != nil {
		kind = wire.KindFailure
		payload, _ = json.Marshal(wire.Fail(err))
	}
	_ = st.send(kind, payload)
	return err
}
