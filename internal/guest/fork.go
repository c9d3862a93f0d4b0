package guest

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	// controlTimeout bounds the sending of a control request, which blocks only if the agent has long stopped reading.
	// It also runs while a busy host keeps the sender waiting, and must outlast that.
	controlTimeout = time.Minute
	// maxUnanswered bounds what a silent agent can make the client remember.
	maxUnanswered = 1024
)

// Wake describes a new copy of a machine.
type Wake struct {
	Identity
	TrackChanges bool // start recording for Changes
	KeepTracking bool // go on with the record that the machine had when it was saved
}

// Hold freezes the workloads, so that a fork made now runs none of them before its Wake. Commands asked for meanwhile
// wait. Holds nest, and each needs a Release, even one that failed: the agent may yet act on it.
func (c *Client) Hold(ctx context.Context) error {
	c.controlMu.Lock()
	c.holds++
	held, err := c.sendControl(ctx, agentproto.OpHold, nil)
	c.controlMu.Unlock()
	if err != nil {
		return err
	}
	return held.wait(ctx)
}

// Release undoes one Hold, and does not wait for the agent.
func (c *Client) Release() error {
	c.controlMu.Lock()
	defer c.controlMu.Unlock()
	if c.holds == 0 {
		return fault.New(fault.WrongState, "the guest is not held")
	}
	if c.holds--; c.holds > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), controlTimeout)
	defer cancel()
	_, err := c.sendControl(ctx, agentproto.OpRelease, nil)
	return err
}

// Wake tells a new copy to reseed its kernel's generator, set its clock, take its identity and thaw its workloads. It
// must be the first call for a fork or a restored machine, and is best made just before that is resumed, since it sends
// the present time. It does not wait: other calls may follow at once, and the agent serves them after the wake.
func (c *Client) Wake(ctx context.Context, w Wake) error {
	var random [8 + 32]byte
	rand.Read(random[:])
	c.controlMu.Lock()
	defer c.controlMu.Unlock()
	previous := c.session.Swap(binary.LittleEndian.Uint64(random[:]) | 1)
	awake, err := c.sendControl(ctx, agentproto.OpWake, &agentproto.Wake{
		Identity:     w.Identity,
		Clock:        now(),
		Entropy:      string(random[8:]),
		TrackChanges: w.TrackChanges,
		KeepTracking: w.KeepTracking,
	})
	if err != nil {
		c.session.Store(previous)
		return err
	}
	c.awake = awake
	return nil
}

// Awake waits until the agent has carried out Wake.
func (c *Client) Awake(ctx context.Context) error {
	c.controlMu.Lock()
	awake := c.awake
	c.controlMu.Unlock()
	if awake == nil {
		return fault.New(fault.WrongState, "the guest has not been told to wake")
	}
	return awake.wait(ctx)
}

// SetIdentity renames a running guest.
func (c *Client) SetIdentity(ctx context.Context, id Identity) error {
	return c.call(ctx, exchange{op: agentproto.OpSetIdentity, request: &id})
}

// SetClock sets the guest's wall clock, which stops while the machine is paused, to the host's.
func (c *Client) SetClock(ctx context.Context) error {
	return c.call(ctx, exchange{op: agentproto.OpSetClock, request: new(now())})
}

func now() agentproto.Clock { return agentproto.Clock{UnixNano: time.Now().UnixNano()} }

// sendControl needs controlMu. The answer is nil for a request that has none.
func (c *Client) sendControl(ctx context.Context, op agentproto.Op, body agentproto.Message) (*answer, error) {
	if c.control == nil || c.control.life.Err() != nil {
		l, err := c.connect(ctx)
		if err != nil {
			return nil, err
		}
		c.control = &controlConn{link: l, waiting: make(chan *answer, maxUnanswered)}
		c.control.life, c.control.cancel = context.WithCancelCause(context.Background())
		go func(control *controlConn) { _ = control.end(control.receive()) }(c.control)
	}
	control := c.control
	var a *answer
	if op != agentproto.OpRelease {
		a = new(answer)
		a.pending, a.settle = context.WithCancelCause(control.life)
		select {
		case control.waiting <- a:
		default:
			return nil, control.end(violation("%d requests have no answer", maxUnanswered))
		}
	}
	_ = control.conn.SetWriteDeadline(time.Now().Add(controlTimeout))
	if err := control.request(op, body); err != nil {
		return nil, control.end(err)
	}
	return a, nil
}

// controlConn is the lasting connection for wakes, holds and releases, which the agent answers in order.
type controlConn struct {
	*link
	waiting chan *answer
	life    context.Context // its end fails every answer that is pending
	cancel  context.CancelCauseFunc
}

type answer struct {
	pending context.Context // a success ends it without a cause
	settle  context.CancelCauseFunc
}

func (a *answer) wait(ctx context.Context) error {
	select {
	case <-a.pending.Done():
		if err := context.Cause(a.pending); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	case <-ctx.Done():
		return interrupted(ctx)
	}
}

// receive takes nothing but the answers that are due, so an agent cannot keep it busy.
func (c *controlConn) receive() (err error) {
	defer fault.Recover(func(panicked error) { err = panicked })
	for {
		switch kind, payload, err := c.frames.Receive(); {
		case err != nil:
			return lost(err)
		case kind == agentproto.Reply && len(c.waiting) > 0:
			(<-c.waiting).settle(nil)
		case kind == agentproto.Failure && len(c.waiting) > 0:
			(<-c.waiting).settle(refusal(payload))
		default:
			return violation("it spoke out of turn")
		}
	}
}

func (c *controlConn) end(cause error) error {
	cause = c.close(cause)
	c.cancel(cause)
	return cause
}
