package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const networkDevice = "eth0"

func configureNetwork() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	if err := netlink.LinkSetUp(loopback); err != nil {
		return err
	}
	link, err := netlink.LinkByName(networkDevice)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil // the machine has no network device
	}
	if err != nil {
		return err
	}
	address := net.IPNet{IP: net.ParseIP(netrule.GuestAddr), Mask: net.CIDRMask(24, 32)}
	return errors.Join(
		netlink.LinkSetMTU(link, netrule.MTU),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: &address}),
		netlink.LinkSetUp(link),
		netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(netrule.GatewayAddr)}),
	)
}

// dialTCP joins the host's connection to a server in the guest.
func (a *agent) dialTCP(c *call, dial *agentproto.Dial) error {
	server, err := dialLocal(dial.Port)
	if err != nil {
		return err
	}
	defer server.Close()
	c.answer(nil, nil)
	defer c.socket.Close()

	// A stream that stops without End was reset. That is passed on, lest a part be taken for the whole.
	received := make(chan struct{})
	go func() {
		defer close(received)
		switch err := relay(server, c.Reader()); {
		case err == nil:
			_ = server.CloseWrite()
			_ = relay(io.Discard, c.Reader()) // returns when the host hangs up
		case errors.Is(err, agentproto.ErrCutShort):
			_ = server.SetLinger(0)
		default:
			return // the server takes no more, but what it has already said must still reach the host
		}
		server.Close()
	}()
	if relay(c.Writer(agentproto.Data), server) != nil || c.Send(agentproto.End, nil) != nil {
		c.socket.Close()
	}
	<-received
	return nil
}

func dialLocal(port uint16) (*net.TCPConn, error) {
	dialer := net.Dialer{
		Timeout:   10 * time.Second, // reached only if the server's backlog stays full
		KeepAlive: -1,               // keep-alives would be timers in an idle guest
	}
	var first error
	for _, address := range []string{"127.0.0.1", "::1", netrule.GuestAddr} {
		to := netip.AddrPortFrom(netip.MustParseAddr(address), port)
		server, err := dialer.DialTCP(context.Background(), "tcp", netip.AddrPort{}, to)
		if err == nil {
			return server, nil
		}
		first = cmp.Or(first, err)
	}
	if errors.Is(first, unix.ECONNREFUSED) {
		return nil, fault.New(fault.Unavailable, "nothing listens on port %d in the guest", port)
	}
	return nil, fmt.Errorf("connecting to port %d in the guest: %w", port, first)
}

// relay copies through a pooled buffer. The wrappers hide the shortcuts that io would take, which allocate.
func relay(to io.Writer, from io.Reader) error {
	chunk := agentproto.NewChunk()
	defer chunk.Release()
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, chunk.Space())
	return err
}

// control runs f on a file's descriptor, which stays open meanwhile.
func control(file *os.File, f func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return os.ErrClosed
	}
	return err
}
