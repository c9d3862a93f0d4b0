package network

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	idleCopyBuffer = 2 << 10
	busyCopyBuffer = 64 << 10
	// drainTimeout is how long the data that a peer sent before it reset the connection has to get through.
	drainTimeout = time.Second
)

var copyPool = sync.Pool{New: func() any { return new([busyCopyBuffer]byte) }}

// splice copies both ways until both have ended, passing on half-closes. A failure on either side, or the end of
// ctx, resets both. So does a panic, of which failed is told. The caller closes them.
func splice(ctx context.Context, a, b net.Conn, failed func(error)) {
	reset := sync.OnceFunc(func() {
		defer fault.Recover(failed)
		abort(a)
		abort(b)
	})
	defer context.AfterFunc(ctx, reset)()

	var broken atomic.Bool
	var deadline *time.Timer
	carry := func(to, from net.Conn) {
		defer fault.Recover(func(err error) {
			failed(err)
			reset()
		})
		readErr, writeErr := pump(to, from)
		if writeErr == nil && (readErr != nil || broken.Load()) {
			broken.Store(true)
			reset()
			return
		}
		if writeErr == nil {
			writeErr = closeWrite(to)
		}
		// What the failed side sent first, such as an HTTP error, may still be on its way in the other direction.
		if writeErr != nil && !broken.Swap(true) {
			deadline = time.AfterFunc(drainTimeout, reset)
		}
	}
	var other sync.WaitGroup
	other.Go(func() { carry(a, b) })
	carry(b, a)
	other.Wait()
	if deadline != nil {
		deadline.Stop()
	}
	if broken.Load() {
		reset()
	}
}

// pump copies until the end of from. It holds a large buffer only while data comes in bulk.
func pump(to io.Writer, from io.Reader) (readErr, writeErr error) {
	small := make([]byte, idleCopyBuffer)
	var large *[busyCopyBuffer]byte
	for buf := small; readErr == nil && writeErr == nil; {
		var count int
		if count, readErr = from.Read(buf); count > 0 {
			_, writeErr = to.Write(buf[:count])
		}
		if busy := count >= len(small); busy && large == nil {
			large = copyPool.Get().(*[busyCopyBuffer]byte)
			buf = large[:]
		} else if !busy && large != nil {
			copyPool.Put(large)
			buf, large = small, nil
		}
	}
	if large != nil {
		copyPool.Put(large)
	}
	if readErr == io.EOF {
		readErr = nil
	}
	return readErr, writeErr
}

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// abort ends a connection so that its peer cannot mistake a cut stream for a whole one.
func abort(conn net.Conn) {
	switch conn := conn.(type) {
	case interface{ Abort() }:
		conn.Abort()
		return
	case interface{ SetLinger(int) error }:
		_ = conn.SetLinger(0) // fails only if the connection has ended already
	}
	conn.Close()
}
