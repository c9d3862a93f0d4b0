package network

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func dialerTo(server string) GuestDialer {
	return func(_ context.Context, port uint16) (net.Conn, error) {
		if port != 80 {
			return nil, syscall.ECONNREFUSED
		}
		return net.Dial("tcp", server)
	}
}

func publish(t *testing.T, dial GuestDialer) *Port {
	port := must(Publish(PortSpec{Guest: 80}, dial, func(err error) { t.Error(err) }))
	t.Cleanup(port.Close)
	return port
}

func connect(t *testing.T, port *Port) (net.Conn, error) {
	conn, err := net.Dial("tcp", netip.AddrPortFrom(hostLoopback, port.Spec().Host).String())
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(testTimeout))
}

func TestPublishedPort(t *testing.T) {
	port := publish(t, dialerTo(serve(t, echo)))
	if addr := port.listener.Addr().(*net.TCPAddr); !addr.IP.IsLoopback() {
		t.Fatalf("listens on %v", addr)
	}
	expectBulkEcho(t, must(connect(t, port)))
	if _, err := Publish(port.Spec(), nil, nil); fault.CodeOf(err) != fault.Exists {
		t.Errorf("publishing it twice: %v", err)
	}
	old := must(connect(t, port))
	expectEcho(t, old, "hello")

	unreachable := publish(t, func(context.Context, uint16) (net.Conn, error) { return nil, io.EOF })
	if conn, err := connect(t, unreachable); err == nil {
		expectReset(t, conn)
	} else if !errors.Is(err, syscall.ECONNRESET) {
		t.Fatal(err)
	}
	port.Close()
	expectReset(t, old)
	must(Publish(port.Spec(), nil, nil)).Close()
}

func TestPublishedPortLimit(t *testing.T) {
	var dials atomic.Int32
	giveUp := make(chan struct{})
	port := publish(t, func(ctx context.Context, _ uint16) (net.Conn, error) {
		dials.Add(1)
		select {
		case <-giveUp:
		case <-ctx.Done():
		}
		return nil, io.EOF
	})
	for range maxPortConnections + 5 {
		must(connect(t, port))
	}
	eventually(t, "the limit is reached", func() bool { return dials.Load() >= maxPortConnections })
	giveUp <- struct{}{}
	eventually(t, "the next is let in", func() bool { return dials.Load() > maxPortConnections })
	if got := dials.Load(); got != maxPortConnections+1 {
		t.Fatalf("%d connections were let in", got)
	}
}

func TestGuestCannotReachAPublishedPort(t *testing.T) {
	sibling := publish(t, nil)
	w := &world{server: serve(t, echo)}
	g := newGuest(t, netrule.Rules{HostPorts: []uint16{sibling.Spec().Host}}, w.outside())
	to := netip.AddrPortFrom(hostAddr, sibling.Spec().Host).String()
	if _, err := g.dial("tcp", to); err == nil {
		t.Fatal("a guest reached its sibling")
	}
	sibling.Close()
	expectEcho(t, must(g.dial("tcp", to)), "no longer a sandbox's port")
}

type panickingConn struct{ net.Conn }

func (panickingConn) Write([]byte) (int, error) { panic("a bug") }

func TestAPanicInAPublishedPortIsReported(t *testing.T) {
	server, failures := serve(t, echo), make(chan error, 1)
	port := must(Publish(PortSpec{Guest: 80}, func(context.Context, uint16) (net.Conn, error) {
		return panickingConn{must(net.Dial("tcp", server))}, nil
	}, func(err error) { failures <- err }))
	defer port.Close()
	conn := must(connect(t, port))
	must(conn.Write([]byte("x")))
	if expectReset(t, conn); fault.TraceOf(<-failures) == "" {
		t.Error("there is no stack")
	}
}
