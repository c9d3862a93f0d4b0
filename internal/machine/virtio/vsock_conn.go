package virtio

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/devices"
)

const (
	// windowSize bounds what a connection buffers in each direction.
	windowSize = 256 << 10
	// earlyCredit may be sent before the guest has said how much it takes.
	earlyCredit = 16 << 10
	// lingerTime is how long a closed connection waits for the guest to take what was written.
	lingerTime = 30 * time.Second
)

// conn is a net.Conn to the guest. The device's connsMu guards all of it.
type conn struct {
	link
	device  *Vsock
	changed sync.Cond

	in, out                     bytes.Buffer
	readDeadline, writeDeadline time.Time
	linger                      *time.Timer

	// Byte counts, which wrap.
	sent, guestDrained, guestBufferSize uint32
	drained, reportedDrained            uint32

	scheduled    bool // it is in device.due
	requested    bool // the guest has been told of it
	accepted     bool
	owesCredit   bool
	writeClosed  bool
	shutdownSent bool
	closed       bool
	guestShut    uint32 // shutReceive and shutSend
	failure      error  // set once the device has forgotten it
}

func (c *conn) schedule() {
	if c.failure != nil {
		return
	}
	if !c.scheduled {
		c.scheduled = true
		c.device.due = append(c.device.due, c)
	}
	c.device.kick()
}

// drop makes the device forget the connection. What it has received can still be read.
func (c *conn) drop(cause error) {
	c.failure, c.out = cause, bytes.Buffer{}
	delete(c.device.conns, c.link)
	if c.linger != nil {
		c.linger.Stop()
	}
	c.changed.Broadcast()
}

// abort is drop with a word to the guest.
func (c *conn) abort(cause error) {
	if c.requested {
		c.device.queueReset(c.link)
	}
	c.drop(cause)
}

// handle takes a packet from the guest.
func (c *conn) handle(h vsockHeader, payload []byte) {
	switch h.op {
	case opReset:
		if c.accepted {
			c.drop(syscall.ECONNRESET)
		} else {
			c.drop(syscall.ECONNREFUSED)
		}
		return
	case opResponse:
		c.accepted = true
	case opData:
		if c.in.Len()+len(payload) > windowSize || c.guestShut&shutSend != 0 {
			c.abort(syscall.EPROTO)
			return
		}
		if c.closed {
			c.drain(len(payload))
		} else {
			c.in.Write(payload)
		}
	case opShutdown:
		if c.guestShut |= h.flags & (shutReceive | shutSend); c.guestShut == shutReceive|shutSend {
			c.abort(syscall.EPIPE)
			return
		}
	case opCreditRequest:
		c.owesCredit = true
	case opCreditUpdate:
	default:
		c.abort(syscall.EPROTO)
		return
	}
	c.guestBufferSize, c.guestDrained = h.bufferSize, h.drained
	if c.owesCredit || c.out.Len() > 0 {
		c.schedule()
	}
	c.changed.Broadcast()
}

// drain counts bytes as read. Linux sends no more than its own buffer size between updates.
func (c *conn) drain(n int) {
	c.drained += uint32(n)
	if c.drained-c.reportedDrained >= min(windowSize, c.guestBufferSize)/4 {
		c.owesCredit = true
		c.schedule()
	}
}

func (c *conn) credit() int {
	return max(int(c.guestBufferSize)-int(c.sent-c.guestDrained), 0)
}

// appendPacket appends the connection's next packet, if it has one.
func (c *conn) appendPacket(data []byte, room int) []byte {
	h := vsockHeader{link: c.link, bufferSize: windowSize, drained: c.drained}
	var payload []byte
	switch {
	case c.failure != nil:
		return data
	case !c.requested:
		h.op, c.requested = opRequest, true
	case c.out.Len() > 0 && c.credit() > 0:
		payload = c.out.Next(min(room, c.credit()))
		h.op, h.length = opData, uint32(len(payload))
		c.sent += h.length
		c.changed.Broadcast()
	case c.out.Len() == 0 && c.closed:
		// Linux lets a reset socket's reader have what it received, and then the end of file.
		h.op = opReset
		c.drop(net.ErrClosed)
	case c.out.Len() == 0 && c.writeClosed && !c.shutdownSent:
		h.op, h.flags, c.shutdownSent = opShutdown, shutSend, true
	case c.owesCredit:
		h.op = opCreditUpdate
	default:
		return data
	}
	c.owesCredit, c.reportedDrained = false, c.drained
	return append(h.appendTo(data), payload...)
}

func (c *conn) Read(data []byte) (int, error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for {
		switch {
		case c.closed:
			return 0, c.opError("read", net.ErrClosed)
		case passed(c.readDeadline):
			return 0, c.opError("read", os.ErrDeadlineExceeded)
		case c.in.Len() > 0 || len(data) == 0:
			n := copy(data, c.in.Next(len(data)))
			c.drain(n)
			return n, nil
		case c.guestShut&shutSend != 0:
			return 0, io.EOF
		case c.failure != nil:
			return 0, c.opError("read", c.failure)
		}
		c.wait(c.readDeadline)
	}
}

func (c *conn) Write(data []byte) (written int, err error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for {
		switch room := windowSize - c.out.Len(); {
		case c.closed:
			return written, c.opError("write", net.ErrClosed)
		case passed(c.writeDeadline):
			return written, c.opError("write", os.ErrDeadlineExceeded)
		case c.failure != nil || c.writeClosed || c.guestShut&shutReceive != 0:
			return written, c.opError("write", cmp.Or(c.failure, error(syscall.EPIPE)))
		case room > 0:
			n := min(room, len(data)-written)
			c.out.Write(data[written:][:n])
			c.schedule()
			if written += n; written == len(data) {
				return written, nil
			}
		}
		c.wait(c.writeDeadline)
	}
}

// CloseWrite gives the guest an end of file after what has been written.
func (c *conn) CloseWrite() error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	c.writeClosed = true
	c.schedule()
	c.changed.Broadcast()
	return nil
}

func (c *conn) Close() error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	c.drain(c.in.Len())
	c.in = bytes.Buffer{}
	c.changed.Broadcast()
	if c.failure != nil {
		return nil
	}
	c.schedule()
	c.linger = time.AfterFunc(lingerTime, func() {
		c.changed.L.Lock()
		defer c.changed.L.Unlock()
		if c.failure == nil {
			c.abort(net.ErrClosed)
			c.device.kick()
		}
	})
	return nil
}

func (c *conn) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: "vsock", Addr: c.RemoteAddr(), Err: err}
}

type vsockAddr struct{ cid, port uint32 }

func (vsockAddr) Network() string  { return "vsock" }
func (a vsockAddr) String() string { return fmt.Sprintf("%d:%d", a.cid, a.port) }

func (c *conn) LocalAddr() net.Addr  { return vsockAddr{hostCID, c.Host} }
func (c *conn) RemoteAddr() net.Addr { return vsockAddr{devices.GuestCID, c.Guest} }

func (c *conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}
func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadlines(t, &c.readDeadline) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *conn) setDeadlines(t time.Time, deadlines ...*time.Time) error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		*d = t
	}
	c.changed.Broadcast()
	return nil
}

func passed(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

// wait returns when the connection may have changed, or the deadline passed.
func (c *conn) wait(deadline time.Time) {
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), func() {
			c.changed.L.Lock()
			defer c.changed.L.Unlock()
			c.changed.Broadcast()
		}).Stop()
	}
	c.changed.Wait()
}
