package network

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func guestOf(t testing.TB, handle func(*net.TCPConn)) *guest {
	return newGuest(t, netrule.Rules{}, (&world{server: serve(t, handle)}).outside())
}

func expectReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.ReadAll(conn); err == nil || !strings.Contains(err.Error(), "reset") {
		t.Fatalf("read ended with %v, want a reset", err)
	}
}

func expectBulkEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	sent := make([]byte, 8<<20)
	must(rand.NewChaCha8([32]byte{}).Read(sent))
	written := make(chan error, 1)
	go func() {
		_, err := conn.Write(sent)
		written <- errors.Join(err, closeWrite(conn))
	}()
	got, err := io.ReadAll(conn)
	if err = errors.Join(err, <-written); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("got %d of %d bytes, or other bytes: %v", len(got), len(sent), err)
	}
}

func TestBulkDataWithWideAndNarrowBuffers(t *testing.T) {
	g := guestOf(t, echo)
	expectBulkEcho(t, must(g.dial("tcp", publicWeb)))
	g.awaitNoConnections(t)
	for range wideConnections {
		must(g.dial("tcp", publicWeb))
	}
	expectBulkEcho(t, must(g.dial("tcp", publicWeb)))
}

func TestGuestWritesOnAfterServerHalfCloses(t *testing.T) {
	received := make(chan string, 1)
	g := guestOf(t, func(conn *net.TCPConn) {
		_ = conn.CloseWrite()
		data, _ := io.ReadAll(conn)
		received <- string(data)
	})
	conn := must(g.dial("tcp", publicWeb))
	must(io.ReadAll(conn))
	must(conn.Write([]byte("late")))
	conn.Close()
	if got := <-received; got != "late" {
		t.Fatalf("server got %q", got)
	}
	g.awaitNoConnections(t)
}

func TestTailArrivesAfterBothSidesClosed(t *testing.T) {
	const size = 1500 << 10 // more than the guest takes unread
	sent := make(chan struct{})
	g := guestOf(t, func(conn *net.TCPConn) {
		_, _ = conn.Write(make([]byte, size))
		close(sent)
	})
	conn := must(g.dial("tcp", publicWeb))
	_ = closeWrite(conn)
	<-sent
	if got := must(io.ReadAll(conn)); len(got) != size {
		t.Fatalf("got %d bytes", len(got))
	}
	g.awaitNoConnections(t)
}

func TestServerResetReachesGuest(t *testing.T) {
	g := guestOf(t, func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 1))
		abort(conn)
	})
	conn := must(g.dial("tcp", publicWeb))
	must(conn.Write([]byte("x")))
	expectReset(t, conn)
	g.awaitNoConnections(t)
}

func (g *guest) resetAll() {
	for _, endpoint := range g.stack.RegisteredEndpoints() {
		endpoint.Abort()
	}
}

func TestGuestResetReachesServer(t *testing.T) {
	ended := make(chan error, 1)
	g := guestOf(t, func(conn *net.TCPConn) {
		readErr, _ := pump(conn, conn)
		ended <- readErr
	})
	expectEcho(t, must(g.dial("tcp", publicWeb)), "x")
	g.resetAll()
	if err := <-ended; !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("server's read ended with %v", err)
	}
	g.awaitNoConnections(t)
}

func TestGuestResetAfterHalfCloseFreesTheSlot(t *testing.T) {
	sawEOF := make(chan struct{})
	g := guestOf(t, func(conn *net.TCPConn) {
		echo(conn)
		close(sawEOF)
		<-t.Context().Done()
	})
	_ = must(g.dial("tcp", publicWeb)).(*gonet.TCPConn).CloseWrite()
	<-sawEOF
	g.resetAll()
	g.awaitNoConnections(t)
}

func TestFailedDialFailsConnect(t *testing.T) {
	w := new(world)
	g := newGuest(t, netrule.Rules{HostPorts: []uint16{80}}, w.outside())
	for _, to := range []string{publicWeb, netrule.HostAddr + ":80"} {
		if _, err := g.dial("tcp", to); err == nil || !strings.Contains(err.Error(), "refused") {
			t.Fatalf("connect to %s: %v", to, err)
		}
	}
	if dialled, _ := w.asked(); strings.Join(dialled, " ") != publicWeb+" 127.0.0.1:80 [::1]:80" {
		t.Fatalf("dialled %v", dialled)
	}
	if refusals := g.network.Load().Refusals(); len(refusals) != 0 {
		t.Fatalf("the remote end's refusal was recorded as ours: %v", refusals)
	}
}

func TestHostPortThroughTheRealDialer(t *testing.T) {
	port := netip.MustParseAddrPort(serve(t, echo)).Port()
	outside := new(world).outside()
	outside.Dial = nil
	g := newGuest(t, netrule.Rules{Egress: "deny", HostPorts: []uint16{port}}, outside)
	expectEcho(t, must(g.dial("tcp", netip.AddrPortFrom(hostAddr, port).String())), "hello")
}

func TestConnectionLimit(t *testing.T) {
	g := newGuest(t, netrule.Rules{}, new(world).outside())
	var last net.Conn
	for range maxConnections {
		last = must(g.dial("tcp", dnsServer.String()))
	}
	if _, err := g.dial("tcp", dnsServer.String()); err == nil {
		t.Fatal("a connection past the limit was let in")
	}
	if got := g.network.Load().Refusals(); len(got) != 1 || got[0].Reason != "too many connections" {
		t.Fatalf("refusals: %v", got)
	}
	last.Close()
	eventually(t, "a slot is free", func() bool { open, _, _ := g.counts(); return open < maxConnections })
	must(g.dial("tcp", dnsServer.String()))
}

func BenchmarkDownload(b *testing.B) {
	chunk := make([]byte, 1<<20)
	g := guestOf(b, func(conn *net.TCPConn) {
		for err := error(nil); err == nil; {
			_, err = conn.Write(chunk)
		}
	})
	conn, into := must(g.dial("tcp", publicWeb)), make([]byte, len(chunk))
	b.SetBytes(int64(len(chunk)))
	for b.Loop() {
		must(io.ReadFull(conn, into))
	}
}

func BenchmarkUpload(b *testing.B) {
	g := guestOf(b, func(conn *net.TCPConn) { _, _ = pump(io.Discard, conn) })
	conn, chunk := must(g.dial("tcp", publicWeb)), make([]byte, 1<<20)
	b.SetBytes(int64(len(chunk)))
	for b.Loop() {
		must(conn.Write(chunk))
	}
}
