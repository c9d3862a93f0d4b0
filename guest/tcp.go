package guest

import (
	"context"
	"errors"
	"net"

	"github.com/kosa8-vmm/kosa8/internal/agentproto"
)

// DialTCP connects to a port of the guest from inside, so it also reaches a server that is bound to the guest's
// localhost. The connection has a CloseWrite method, and outlives ctx.
func (c *Client) DialTCP(ctx context.Context, port uint16) (net.Conn, error) {
	l, err := c.connect(ctx)
	if err != nil {
		return nil, err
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
	return tunnel{l.conn, l}, nil
}

type tunnel struct {
	net.Conn
	link *link
}

func (t tunnel) Read(p []byte) (int, error) { return t.link.frames.Unframed().Read(p) }

func (t tunnel) Close() error { return t.link.close(nil) }

func (t tunnel) CloseWrite() error {
	if conn, ok := t.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
