package guest

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// maxTunnels leaves a quarter of a machine's vsock connections for commands and files.
const maxTunnels = 768

// DialTCP connects to a port of the guest from inside, so it also reaches a server that is bound to the guest's
// localhost. The connection outlives ctx, has the methods CloseWrite and Abort, and is of no use once a deadline has
// passed.
func (c *Client) DialTCP(ctx context.Context, port uint16) (net.Conn, error) {
	if c.tunnels.Add(1) > maxTunnels {
		c.tunnels.Add(-1)
		return nil, fault.New(fault.Exhausted,
			"the sandbox's ports have %d connections, which is the limit; close some", maxTunnels)
	}
	l, err := c.connect(ctx)
	if err != nil {
		c.tunnels.Add(-1)
		return nil, err
	}
	detach := l.detach
	l.detach = func() bool {
		c.tunnels.Add(-1)
		return detach()
	}
	stop := l.closeWith(ctx)
	if err = l.request(agentproto.OpDialTCP, &agentproto.Dial{Port: port}); err == nil {
		err = l.await(exchange{}, nil)
	}
	if !stop() {
		err = interrupted(ctx)
	}
	if err != nil {
		return nil, l.close(err)
	}
	return &tunnel{Conn: l.conn, link: l, in: l.frames.Reader(), out: l.frames.Writer(agentproto.Data)}, nil
}

// tunnel frames a TCP stream, because a bare vsock connection cannot tell an end from a reset.
type tunnel struct {
	net.Conn
	link  *link
	in    io.Reader
	out   io.Writer
	ended atomic.Bool
}

func (t *tunnel) Read(p []byte) (int, error) { return t.in.Read(p) }

func (t *tunnel) Write(p []byte) (int, error) {
	if t.ended.Load() {
		return 0, io.ErrClosedPipe
	}
	return t.out.Write(p)
}

// CloseWrite tells the server that nothing more will come.
func (t *tunnel) CloseWrite() error {
	if t.ended.Swap(true) {
		return nil
	}
	return t.link.frames.Send(agentproto.End, nil)
}

// Close resets the connection only if the server has stopped reading.
func (t *tunnel) Close() error {
	_ = t.SetWriteDeadline(time.Now().Add(time.Second))
	_ = t.CloseWrite()
	return t.link.close(nil)
}

// Abort resets the connection.
func (t *tunnel) Abort() { _ = t.link.close(nil) }
