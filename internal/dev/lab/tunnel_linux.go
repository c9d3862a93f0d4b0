package lab

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"
)

// Forward carries connections from a listener on one side of the lab's wall to an address on the other.
type Forward struct {
	Inward       bool   // listen outside and dial inside, or the reverse
	Network      string // tcp or unix
	Listen, Dial string
}

// listen makes a Unix socket private from its first moment.
func (f Forward) listen(ctx context.Context) (net.Listener, error) {
	config := net.ListenConfig{Control: func(network, _ string, socket syscall.RawConn) (err error) {
		if network != "unix" {
			return nil
		}
		if err := socket.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) }); err != nil {
			return err
		}
		return err
	}}
	return config.Listen(ctx, f.Network, f.Listen)
}

// dial connects to a Unix socket as user, since the daemon refuses every other peer, the lab's init included.
func (f Forward) dial(user int) (conn net.Conn, err error) {
	if f.Network != "unix" || user == os.Geteuid() {
		return net.Dial(f.Network, f.Dial)
	}
	var dialing sync.WaitGroup
	dialing.Go(func() {
		runtime.LockOSThread() // for good, so that nothing else runs on the changed thread
		const unchanged = ^uintptr(0)
		// syscall.Seteuid would change every thread.
		if _, _, errno := syscall.RawSyscall(syscall.SYS_SETRESUID, unchanged, uintptr(user), unchanged); errno != 0 {
			err = os.NewSyscallError("setresuid", errno)
			return
		}
		conn, err = net.Dial(f.Network, f.Dial)
	})
	dialing.Wait()
	return conn, err
}

func accepts(socket string) bool {
	conn, err := net.Dial("unix", socket)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

// request opens each of the tunnel's streams.
type request struct {
	// Abort says that stream Number has lost its reader, which yamux cannot tell from a half close.
	// Otherwise Number is an index into the forwards, so neither side can make the other dial anything else.
	Abort  bool
	Number uint32
}

// tunnel is one side's end of all forwards.
type tunnel struct {
	session  *yamux.Session
	forwards []Forward
	inside   bool
	user     int // whose connections they are

	outward sync.RWMutex // held for reading by each copy towards the outside

	mu    sync.Mutex
	conns map[uint32]net.Conn // by stream
}

func newTunnel(session *yamux.Session, forwards []Forward, inside bool, user int) *tunnel {
	t := &tunnel{session: session, forwards: forwards, inside: inside, user: user, conns: map[uint32]net.Conn{}}
	go func() {
		for {
			stream, err := session.AcceptStream()
			if err != nil {
				return
			}
			go t.answer(stream)
		}
	}()
	return t
}

// serve forwards the connections of l until it is closed.
func (t *tunnel) serve(l net.Listener, forward int) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			stream, err := t.session.OpenStream()
			if err != nil {
				return
			}
			defer t.track(stream, conn)()
			if binary.Write(stream, binary.BigEndian, request{Number: uint32(forward)}) == nil {
				t.splice(stream, conn)
			}
		}()
	}
}

func (t *tunnel) answer(stream *yamux.Stream) {
	defer stream.Close()
	var r request
	if binary.Read(stream, binary.BigEndian, &r) != nil {
		return
	}
	if r.Abort {
		t.mu.Lock()
		defer t.mu.Unlock()
		if conn := t.conns[r.Number]; conn != nil {
			// Not Close: what the other side sent last may still be on its way to conn.
			_ = conn.SetReadDeadline(time.Now()) // fails only if it is closed
		}
		return
	}
	if int64(r.Number) < int64(len(t.forwards)) && t.forwards[r.Number].Inward == t.inside {
		if conn, err := t.forwards[r.Number].dial(t.user); err == nil {
			defer conn.Close()
			defer t.track(stream, conn)()
			t.splice(stream, conn)
			return
		}
	}
	stream.Close()
	t.abort(stream)
}

func (t *tunnel) track(stream *yamux.Stream, conn net.Conn) (forget func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conns[stream.StreamID()] = conn
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.conns, stream.StreamID())
	}
}

// splice copies both ways, and passes a half close on.
func (t *tunnel) splice(stream *yamux.Stream, conn net.Conn) {
	var sending sync.WaitGroup
	sending.Go(func() {
		_ = t.copy(stream, conn, t.inside) // however it ends, the other side sees the end of the stream
		stream.Close()
	})
	if t.copy(conn, stream, !t.inside) != nil {
		t.abort(stream)
	}
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // fails only if the peer is gone
	}
	sending.Wait()
}

func (t *tunnel) copy(to io.Writer, from io.Reader, outward bool) error {
	if outward {
		t.outward.RLock()
		defer t.outward.RUnlock()
	}
	_, err := io.Copy(to, from)
	return err
}

// drain lets the last answers of a command that has ended reach those clients that are reading.
func (t *tunnel) drain() {
	drained := make(chan struct{})
	go func() {
		t.outward.Lock()
		defer t.outward.Unlock()
		close(drained)
	}()
	select {
	case <-drained:
	case <-time.After(5 * time.Second):
	}
}

// abort makes the other side stop writing to stream, and drops what it has written.
func (t *tunnel) abort(stream *yamux.Stream) {
	notice, err := t.session.OpenStream()
	if err != nil {
		return
	}
	err = binary.Write(notice, binary.BigEndian, request{Abort: true, Number: stream.StreamID()})
	notice.Close()
	if err == nil {
		_, _ = io.Copy(io.Discard, stream) // fails only with the whole session
	}
}
