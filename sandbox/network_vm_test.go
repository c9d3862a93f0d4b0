//go:build vm

package sandbox

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// fakeInternet stands for everything outside. Whatever is dialled, the test's own echo servers answer.
type fakeInternet struct {
	tcp net.Listener
	udp net.PacketConn

	mu      sync.Mutex
	dialled []string
}

var fakeNames = map[string]string{
	"one.example.com":     "11.0.0.1",
	"other.example.org":   "11.0.0.2",
	"rebound.example.com": "10.0.0.1",
}

func useFakeInternet(t *testing.T) *fakeInternet {
	f := &fakeInternet{
		tcp: get(net.Listen("tcp", "127.0.0.1:0"))(t),
		udp: get(net.ListenPacket("udp", "127.0.0.1:0"))(t),
	}
	go func() {
		for conn, err := f.tcp.Accept(); err == nil; conn, err = f.tcp.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	go func() {
		packet := make([]byte, 2048)
		for n, from, err := f.udp.ReadFrom(packet); err == nil; n, from, err = f.udp.ReadFrom(packet) {
			_, _ = f.udp.WriteTo(packet[:n], from)
		}
	}()
	m := manager(t)
	usual := m.outside
	m.outside = network.Outside{Dial: f.dial, Resolver: f, HostAddrs: func() ([]netip.Addr, error) { return nil, nil }}
	t.Cleanup(func() {
		m.outside = usual
		f.tcp.Close()
		f.udp.Close()
	})
	return f
}

func (f *fakeInternet) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	if address, known := fakeNames[strings.TrimSuffix(host, ".")]; known {
		return []netip.Addr{netip.MustParseAddr(address)}, nil
	}
	return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
}

func (f *fakeInternet) dial(ctx context.Context, protocol string, to netip.AddrPort) (net.Conn, error) {
	f.mu.Lock()
	f.dialled = append(f.dialled, protocol+" "+to.String())
	f.mu.Unlock()
	server := map[string]net.Addr{"tcp": f.tcp.Addr(), "udp": f.udp.LocalAddr()}[protocol]
	return new(net.Dialer).DialContext(ctx, protocol, server.String())
}

func (f *fakeInternet) wantDialled(t *testing.T, want ...string) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.dialled, want) {
		t.Errorf("dialled %q, want %q", f.dialled, want)
	}
}

// reachable echoes through each "HOST PORT", and prints a + or a - for it.
func reachable(targets ...string) string {
	return `for to in "` + strings.Join(targets, `" "`) + `"; do echo -n + | nc $to 2>/dev/null || echo -n -; done`
}

func wantRefusals(t *testing.T, s *Sandbox, targets ...string) {
	t.Helper()
	refusals := get(s.Inspect(t.Context()))(t).Refusals
	for _, target := range targets {
		if !slices.ContainsFunc(refusals, func(r Refusal) bool { return r.Target == target }) {
			t.Errorf("%s is not among the refusals %+v", target, refusals)
		}
	}
}

func TestVMNetworkOpensThePublicInternetOnly(t *testing.T) {
	internet := useFakeInternet(t)
	s := create(t, "web", Config{})
	expect(t, s, "ip -o -4 addr show eth0 | grep -o 'inet [0-9.]*'", "inet "+netrule.GuestAddr)
	expect(t, s,
		reachable("one.example.com 80", "rebound.example.com 80", "169.254.169.254 80", "host.kosa8.internal 22"),
		"+---")
	// The server echoes the query, which is no answer, but shows that a datagram went both ways.
	expect(t, s, "nslookup -debug -timeout=1 -retry=1 -type=a x.example 11.0.0.2 2>&1 | grep -c 'Query #0 completed'",
		"1")
	internet.wantDialled(t, "tcp 11.0.0.1:80", "udp 11.0.0.2:53")
	wantRefusals(t, s, "10.0.0.1:80", "169.254.169.254:80")
}

func TestVMNetworkRulesHoldInAFork(t *testing.T) {
	internet := useFakeInternet(t)
	s := create(t, "web", Config{EgressAllow: []string{"*.example.com:80"}})
	child := fork(t, s, 1)[0]
	expect(t, child, reachable("one.example.com 80", "one.example.com 81", "other.example.org 80", "11.0.0.2 80"),
		"+---")
	internet.wantDialled(t, "tcp 11.0.0.1:80")
	wantRefusals(t, child, "11.0.0.1:81", "other.example.org", "11.0.0.2:80")
}

func TestVMNetworkConnectionsStayWithTheParent(t *testing.T) {
	useFakeInternet(t)
	s := create(t, "web", Config{})
	// Two clients wait on open connections: one to the outside, and one to a server in the guest.
	sh(t, s, `cd /tmp; mkfifo far.in far.out near.in near.out
nc -ll -p 7 -e cat >/dev/null 2>&1 &
until netstat -ltn | grep -q :7; do :; done
(nc 11.0.0.1 7; echo ended; sleep 1000) <>far.in 1<>far.out 2>/dev/null &
nc 127.0.0.1 7 <>near.in 1<>near.out 2>/dev/null &`)
	const say = "cd /tmp; for to in %s; do echo $to >$to.in; read line <$to.out; echo -n $line.; done"
	expect(t, s, fmt.Sprintf(say, "far near"), "far.near.")

	child := fork(t, s, 1)[0]
	expect(t, child, "read line </tmp/far.out; echo $line", "ended")
	expect(t, child, fmt.Sprintf(say, "near"), "near.")
	expect(t, child, reachable("11.0.0.1 7"), "+")
	expect(t, s, fmt.Sprintf(say, "far near"), "far.near.")
}
