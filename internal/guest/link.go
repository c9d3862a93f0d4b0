package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// link is one connection to the agent.
type link struct {
	client *Client
	conn   net.Conn
	frames *agentproto.Conn
	detach func() bool // makes the client forget it
	heard  bool        // a frame has arrived; belongs to the goroutine that receives

	once  sync.Once
	cause error // why this end closed the link; set under once
}

// close ends the link, and returns the cause given to the first call.
func (l *link) close(cause error) error {
	l.once.Do(func() {
		l.cause = cause
		l.conn.Close()
		l.detach()
	})
	return l.cause
}

// closeWith closes the link when ctx ends, until stop is called.
func (l *link) closeWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = l.close(interrupted(ctx)) })
}

// run carries out a whole exchange and closes the link.
func (l *link) run(ctx context.Context, e exchange) error {
	defer l.closeWith(ctx)()
	err := l.request(e.op, e.request)
	if err == nil {
		if e.upload != nil {
			// The agent may refuse before it has read everything, so its answer is awaited meanwhile.
			go func() {
				if err := l.sendAll(e.upload, func() bool { return true }); err != nil {
					_ = l.close(err)
				}
			}()
		}
		err = l.await(e, nil)
	}
	return l.close(err)
}

func (l *link) request(op agentproto.Op, body agentproto.Message) error {
	err := l.frames.SendRequest(op, l.client.session.Load(), body)
	if err != nil && fault.CodeOf(err) != fault.Invalid {
		return lost(err)
	}
	return err
}

// sendAll sends r, asking permit before each frame, and returns only r's errors: a failure to send is left for the
// receiver to notice. If r fails, no End frame is sent, so that the agent does not take a part for the whole.
func (l *link) sendAll(r io.Reader, permit func() bool) error {
	chunk := agentproto.NewChunk()
	defer chunk.Release()
	for {
		var err error
		chunk.Len, err = r.Read(chunk.Space())
		stopped := chunk.Len > 0 && (!permit() || l.frames.SendChunk(agentproto.Data, chunk) != nil)
		switch {
		case err != nil && !errors.Is(err, io.EOF):
			return fmt.Errorf("reading what to send to the guest: %w", err)
		case stopped:
			return nil
		case err != nil:
			_ = l.frames.Send(agentproto.End, nil)
			return nil
		}
	}
}

// await passes on stream frames until the request ends.
func (l *link) await(e exchange, credit func()) error {
	for {
		kind, payload, err := l.frames.Receive()
		if err != nil {
			return lost(err)
		}
		l.heard = true
		switch kind {
		case agentproto.Reply:
			if err := agentproto.Unmarshal(payload, e.reply); err != nil {
				return violation("%v", err)
			}
			return nil
		case agentproto.Failure:
			return refusal(payload)
		case agentproto.Data:
			err = deliver(e.data, payload)
		case agentproto.Stderr:
			err = deliver(e.stderr, payload)
		case agentproto.Started:
			var start Start
			if err := agentproto.Unmarshal(payload, &start); err != nil {
				return violation("%v", err)
			}
			if started := e.started; started != nil {
				e.started = nil
				started(start)
			}
		case agentproto.Credit:
			if credit != nil {
				credit()
			}
		}
		if err != nil {
			return err
		}
	}
}

func deliver(w io.Writer, payload []byte) error {
	if w == nil || len(payload) == 0 {
		return nil
	}
	_, err := w.Write(payload)
	return err
}

// refusal turns a Failure frame into an error. The agent may not use codes that speak for the host.
func refusal(payload []byte) error {
	var failure agentproto.Error
	if err := agentproto.Unmarshal(payload, &failure); err != nil {
		return violation("%v", err)
	}
	code := fault.Code(failure.Code)
	switch code {
	case fault.Invalid, fault.NotFound, fault.Exists, fault.WrongState, fault.Forbidden, fault.Exhausted, fault.Corrupt,
		fault.Incompatible, fault.Unavailable, fault.Internal, fault.Conflict:
	default:
		code = fault.GuestFailed
	}
	return fault.New(code, "%s", printable(failure.Message))
}

func printable(s string) string {
	const limit = 2048
	if len(s) > limit {
		s = s[:limit] + "…"
	}
	return termtext.Line(s)
}

// lost does not wrap err, lest a caller take the guest's io.EOF for the end of its own stream.
func lost(err error) error {
	return fault.New(fault.GuestFailed, "lost the connection to the guest agent: %s", err.Error())
}

func violation(format string, args ...any) error {
	return fault.New(fault.GuestFailed, "the guest agent broke the protocol: "+format, args...)
}

func interrupted(ctx context.Context) error {
	return fmt.Errorf("waiting for the guest agent: %w", ctx.Err())
}
