package network

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// connection is what a fork needs to know of a TCP connection. Network.mu guards it.
type connection struct {
	wide        bool
	established bool
	ack         uint32 // the guest's latest acknowledgement
}

func (n *Network) inputTCP(ip header.IPv4) {
	segment := header.TCP(ip.Payload())
	if len(segment) < header.TCPMinimumSize {
		return
	}
	id, flags := flowOf(ip, segment), segment.Flags()
	if engine := n.track(id, segment); engine != nil {
		engine.input(ip)
	} else if flags.Contains(header.TCPFlagAck) && !flags.Contains(header.TCPFlagRst) {
		n.sendTCP(id, header.TCPFlagRst, segment.AckNumber(), 0)
	}
}

// track notes what a segment says of its connection. It returns the engine if the segment opens a connection or
// belongs to one.
func (n *Network) track(id flowID, segment header.TCP) *engine {
	flags := segment.Flags()
	opens := flags&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst) == header.TCPFlagSyn
	n.mu.Lock()
	defer n.mu.Unlock()
	if opens || flags.Contains(header.TCPFlagRst) {
		delete(n.inherited, id)
	}
	c := n.connections[id]
	switch {
	case n.closed, c == nil && !opens:
		return nil
	case c != nil && flags.Contains(header.TCPFlagAck):
		c.established, c.ack = true, segment.AckNumber()
	case n.engine == nil:
		var err error
		if n.engine, err = newEngine(n.deliver, n.accept); err != nil {
			n.refusals.add(Refusal{Protocol: "tcp", Target: id.remote.String(), Reason: err.Error()})
		}
		n.connections = map[flowID]*connection{}
	}
	return n.engine
}

// admit takes a slot for a connection, or returns nil.
func (n *Network) admit(id flowID) *connection {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.open == maxConnections {
		return nil
	}
	c := &connection{wide: n.wide < wideConnections}
	n.open++
	if c.wide {
		n.wide++
	}
	n.connections[id] = c
	return c
}

func (n *Network) release(id flowID, c *connection) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.open--
	if c.wide {
		n.wide--
	}
	if n.connections[id] == c { // the guest may be using the port again
		delete(n.connections, id)
	}
}

// accept serves one connection from its SYN to its end, on a goroutine of its own. The handshake is completed
// only when the remote end has answered, so that the guest's connect fails as it would without us.
func (n *Network) accept(request *tcp.ForwarderRequest) {
	if !n.enter() {
		request.Complete(false)
		return
	}
	defer n.workers.Done()
	defer fault.Recover(n.failed)
	ends := request.ID()
	id := flowID{ends.RemotePort, netip.AddrPortFrom(fromStack(ends.LocalAddress), ends.LocalPort)}
	c := n.admit(id)
	if c == nil {
		n.refuse("tcp", id.remote, "too many connections")
		request.Complete(true)
		return
	}
	defer n.release(id, c)

	if id.remote == dnsServer {
		if guest := n.handshake(request, c); guest != nil {
			n.serveDNS(guest)
			guest.finish()
		}
		return
	}
	if names := n.secretHosts(id.remote); len(names) > 0 {
		if _, allowed := n.route("tcp", id.remote); !allowed {
			request.Complete(true)
		} else if guest := n.handshake(request, c); guest != nil {
			n.intercept(guest, id.remote, names)
			guest.finish()
		}
		return
	}
	remote := n.dialTCP(id.remote, "")
	if remote == nil {
		request.Complete(true)
		return
	}
	guest := n.handshake(request, c)
	if guest == nil {
		abort(remote)
		return
	}
	splice(guest.alive, guest, remote, n.failed)
	remote.Close()
	guest.finish()
}

// dialTCP returns nil on failure. name is what the guest meant by the address, if that is known.
func (n *Network) dialTCP(to netip.AddrPort, name string) net.Conn {
	target, ok := n.route("tcp", to)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(n.ctx, dialTimeout)
	defer cancel()
	var conn net.Conn
	proxy, host, err := n.proxyRoute(to, name)
	if proxy != nil && err == nil {
		if conn, err = n.tunnel(ctx, proxy, host); err == nil {
			return conn
		}
	}
	// Most proxies tunnel only HTTPS, and the host's own programs reach other ports without them.
	direct := err == nil || errors.Is(err, errProxyRefused) && to.Port() != httpsPort
	if !direct || n.isStandIn(to) {
		n.refuse("tcp", to, termtext.Line(cmp.Or(err, errors.New("only the proxy knows the name")).Error()))
		return nil
	}
	conn, err = n.outside.Dial(ctx, "tcp", target)
	if target.Addr() == hostLoopback && errors.Is(err, syscall.ECONNREFUSED) {
		// Many servers that are told to listen on localhost take only ::1.
		conn, err = n.outside.Dial(ctx, "tcp", netip.AddrPortFrom(netip.IPv6Loopback(), target.Port()))
	}
	if err != nil {
		return nil
	}
	return conn
}

// guestConn is our end of a connection with the guest.
type guestConn struct {
	*gonet.TCPConn
	endpoint  tcpip.Endpoint
	hangUp    waiter.Entry
	sentFIN   atomic.Bool
	alive     context.Context // ends when the connection is reset or the network closed
	cancel    context.CancelFunc
	ended     context.Context // also ends when the connection has closed in good order
	markEnded context.CancelFunc
}

func (n *Network) handshake(request *tcp.ForwarderRequest, c *connection) *guestConn {
	queue := new(waiter.Queue)
	endpoint, err := request.CreateEndpoint(queue)
	request.Complete(err != nil)
	if err != nil {
		return nil
	}
	size := int64(narrowBuffer)
	if c.wide {
		size = wideBuffer
	}
	options := endpoint.SocketOptions()
	options.SetSendBufferSize(size, true)
	options.SetReceiveBufferSize(size, true)
	// Probes find a guest that has silently forgotten a half-closed connection. They are many, so that a paused
	// guest keeps its connections. Neither option can fail on a TCP endpoint.
	_ = endpoint.SetSockOpt(new(tcpip.KeepaliveIdleOption(2 * time.Minute)))
	_ = endpoint.SetSockOptInt(tcpip.KeepaliveCountOption, 1<<20)
	options.SetKeepAlive(true)

	g := &guestConn{TCPConn: gonet.NewTCPConn(queue, endpoint), endpoint: endpoint}
	g.alive, g.cancel = context.WithCancel(n.ctx)
	g.ended, g.markEnded = context.WithCancel(g.alive)
	g.hangUp = waiter.NewFunctionEntry(waiter.EventHUp|waiter.EventErr, func(waiter.EventMask) { g.checkEnded() })
	queue.EventRegister(&g.hangUp)
	g.checkEnded()
	return g
}

// checkEnded notices a reset even while nothing reads from or writes to the guest.
func (g *guestConn) checkEnded() {
	switch state := tcp.EndpointState(g.endpoint.State()); {
	case state == tcp.StateClose && g.sentFIN.Load():
		g.markEnded()
	case state == tcp.StateClose, state == tcp.StateError:
		g.cancel()
	}
}

func (g *guestConn) CloseWrite() error {
	g.sentFIN.Store(true)
	return g.TCPConn.CloseWrite()
}

func (g *guestConn) Abort() {
	g.endpoint.Abort()
	g.cancel()
}

// finish waits until the guest has taken all that was sent. Until then the buffers count against the limits, and
// a fork has a connection to reset.
func (g *guestConn) finish() {
	<-g.ended.Done()
	g.Abort()
	g.Close()
}
