package network

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// goroutines counts those that a Network or a netstack started.
func goroutines() (count int) {
	dump := make([]byte, 8<<20)
	for trace := range strings.SplitSeq(string(dump[:runtime.Stack(dump, true)]), "\n\n") {
		if !strings.Contains(trace, "testing.tRunner") &&
			(strings.Contains(trace, "gvisor") || strings.Contains(trace, "network.(*Network)") ||
				strings.Contains(trace, "network.splice")) {
			count++
		}
	}
	return count
}

func TestHousekeepingNeedsNoStack(t *testing.T) {
	var replies [][]byte
	n := New(
		Config{
			Outside: new(world).outside(),
			Deliver: func(frame []byte) { replies = append(replies, slices.Clone(frame)) },
		},
	)
	defer n.Close()
	ask := func(frame []byte) []byte {
		replies = nil
		n.Input(frame)
		if len(replies) == 0 {
			return nil
		}
		return replies[0][header.EthernetMinimumSize:]
	}
	for _, addr := range []string{netrule.GatewayAddr, netrule.HostAddr} {
		if reply := header.ARP(
			ask(arpFrame(addr)),
		); !reply.IsValid() ||
			string(reply.HardwareAddressSender()) != string(gatewayMAC) {
			t.Errorf("ARP for %s: %x", addr, reply)
		}
		pong := header.IPv4(ask(pingFrame(addr))).Payload()
		if pong[0] != byte(header.ICMPv4EchoReply) || string(pong[4:]) != "idsqhello" ||
			checksum.Checksum(pong, 0) != 0xffff {
			t.Errorf("ping of %s: %q", addr, pong)
		}
	}
	for _, frame := range [][]byte{pingFrame(publicIP), udpFrame("10.1.1.1", 9, nil)} {
		if icmp := header.ICMPv4(
			header.IPv4(ask(frame)).Payload(),
		); icmp.Type() != header.ICMPv4DstUnreachable ||
			!bytes.HasPrefix(frame[14:], icmp.Payload()) {
			t.Errorf("want unreachable, got %x", icmp)
		}
	}
	reset := header.TCP(header.IPv4(ask(tcpFrame(publicIP, 1, header.TCPFlagAck))).Payload())
	if reset.Flags() != header.TCPFlagRst || reset.SequenceNumber() != 77 ||
		!reset.IsChecksumValid(toStack(netip.MustParseAddr(publicIP)), toStack(guestAddr), 0, 0) {
		t.Errorf("stray segment got %x", reset)
	}
	otherSource := pingFrame(netrule.GatewayAddr)
	otherSource[header.EthernetMinimumSize+15]++
	for _, frame := range [][]byte{
		arpFrame(netrule.GuestAddr), arpFrame("192.168.127.3"), otherSource,
		tcpFrame(publicIP, 1, header.TCPFlagRst|header.TCPFlagAck),
	} {
		if reply := ask(frame); reply != nil {
			t.Errorf("%x was answered with %x", frame, reply)
		}
	}
	if n.engine != nil {
		t.Error("a netstack was made")
	}
	eventually(t, "no goroutine runs", func() bool { return goroutines() == 0 })
}

func TestCloseEndsEverything(t *testing.T) {
	server := serve(t, echo)
	for round := range 50 {
		outside := (&world{server: server}).outside()
		dial := outside.Dial
		outside.Dial = func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
			if addr.Addr().String() != publicIP {
				<-ctx.Done() // succeeds only as Close begins, so the handshake starts late
			}
			return dial(ctx, "tcp", addr)
		}
		var closed atomic.Bool
		n := New(Config{Outside: outside, Deliver: func([]byte) {
			if closed.Load() {
				t.Error("a frame was delivered after Close")
			}
		}})
		for port := range uint16(4) {
			n.Input(tcpFrame(publicIP, 1+port, header.TCPFlagSyn))
			n.Input(tcpFrame("203.0.113.8", 1+port, header.TCPFlagSyn))
		}
		n.Input(udpFrame(publicIP, 9, nil))
		if round%2 == 0 {
			eventually(t, "all are admitted", func() bool { n.mu.Lock(); defer n.mu.Unlock(); return n.open == 8 })
		}
		n.Close()
		closed.Store(true)
		n.Input(arpFrame(netrule.GatewayAddr))
		n.Close()
	}
	eventually(t, "no goroutine runs", func() bool { return goroutines() == 0 })
}

func TestCloseResetsOpenConnections(t *testing.T) {
	ended := make(chan struct{})
	g := guestOf(t, func(conn *net.TCPConn) {
		echo(conn)
		close(ended)
	})
	conn := must(g.dial("tcp", publicWeb))
	expectEcho(t, conn, "x")
	g.network.Load().Close()
	expectReset(t, conn)
	<-ended
}

func TestUDP(t *testing.T) {
	server := must(net.ListenPacket("udp4", "127.0.0.1:0"))
	defer server.Close()
	go func() {
		for buf := make([]byte, 1<<16); ; {
			count, from, err := server.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(buf[:count], from)
		}
	}()
	w := &world{server: server.LocalAddr().String()}
	g := newGuest(t, netrule.Rules{}, w.outside())
	busy := must(g.dial("udp", publicWeb))
	expectEcho(t, busy, strings.Repeat("x", 9000))
	const others = maxUDPFlows + 10
	for range others {
		expectEcho(t, must(g.dial("udp", publicWeb)), "once")
		expectEcho(t, busy, "again")
	}
	if _, flows, _ := g.counts(); flows != maxUDPFlows {
		t.Errorf("%d flows are open", flows)
	}
	if dialled, _ := w.asked(); len(dialled) != 1+others {
		t.Errorf("%d dials: the busy flow was displaced", len(dialled))
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(arpFrame(netrule.GatewayAddr), pingFrame(netrule.GatewayAddr))
	f.Add(tcpFrame(publicIP, 1, header.TCPFlagSyn), tcpFrame(publicIP, 1, header.TCPFlagAck))
	f.Add(tcpFrame("127.0.0.1", 1, header.TCPFlagSyn), tcpFrame("224.0.0.1", 0, header.TCPFlagSyn))
	f.Add(udpFrame(netrule.GatewayAddr, 53, query("a.test.", 1, 0)), udpFrame("10.0.0.1", 9, []byte("x")))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		w := new(world)
		n := New(Config{Outside: w.outside(), Deliver: func(frame []byte) {
			ip := header.IPv4(frame[header.EthernetMinimumSize:])
			if len(ip) > netrule.MTU ||
				header.Ethernet(frame).Type() == header.IPv4ProtocolNumber &&
					(!ip.IsValid(len(ip)) || !ip.IsChecksumValid()) {
				t.Errorf("delivered %x", frame)
			}
		}})
		n.Input(first)
		n.Input(second)
		runtime.Gosched() // lets a SYN reach the policy
		n.Close()
		for _, dialled := range w.dialled {
			if addr := netip.MustParseAddrPort(dialled).Addr(); !addr.IsGlobalUnicast() || addr.IsPrivate() {
				t.Errorf("dialled %s", dialled)
			}
		}
	})
}

func BenchmarkIdleFork(b *testing.B) {
	parent := New(Config{})
	b.ReportAllocs()
	for b.Loop() {
		New(Config{Inherit: parent.Capture()}).Close()
	}
}
