package network

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/link/ethernet"
	"gvisor.dev/gvisor/pkg/tcpip/network/arp"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	testTimeout = 20 * time.Second
	// These are documentation addresses, and only ever reach a world.
	publicIP  = "203.0.113.7"
	publicWeb = publicIP + ":80"
	ownIP     = "198.51.100.9"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > testTimeout {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// world is a fake outside. Whatever is dialled leads to the test's own loopback server, or is refused.
type world struct {
	server string
	names  map[string][]string

	mu              sync.Mutex
	dialled, looked []string
}

func (w *world) outside() Outside {
	return Outside{Dial: w.dial, Resolver: w, HostAddrs: func() ([]netip.Addr, error) {
		return []netip.Addr{netip.MustParseAddr(ownIP), netip.MustParseAddr("10.0.0.5")}, nil
	}}
}

func (w *world) dial(_ context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
	w.mu.Lock()
	w.dialled = append(w.dialled, addr.String())
	w.mu.Unlock()
	if w.server == "" {
		return nil, syscall.ECONNREFUSED
	}
	return net.Dial(network, w.server)
}

func (w *world) LookupNetIP(_ context.Context, _, host string) (addrs []netip.Addr, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.looked = append(w.looked, host)
	switch {
	case host == "broken.test":
		return nil, errors.New("server misbehaving")
	case w.names[host] == nil:
		return nil, &net.DNSError{IsNotFound: true}
	}
	for _, addr := range w.names[host] {
		addrs = append(addrs, netip.MustParseAddr(addr))
	}
	return addrs, nil
}

func (w *world) LookupTXT(_ context.Context, name string) ([]string, error) {
	return w.names["txt "+name], nil
}

func (w *world) LookupMX(_ context.Context, name string) ([]*net.MX, error) {
	return []*net.MX{{Host: "mail." + name + ".", Pref: 5}}, nil
}

func (w *world) LookupSRV(context.Context, string, string, string) (string, []*net.SRV, error) {
	return "", []*net.SRV{{Target: "db.test.", Port: 27017}}, nil
}

func (w *world) asked() (dialled, looked []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.dialled), slices.Clone(w.looked)
}

// serve runs a loopback TCP server until the test ends.
func serve(t testing.TB, handle func(*net.TCPConn)) string {
	listener := must(net.Listen("tcp4", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return listener.Addr().String()
}

func echo(conn *net.TCPConn) { _, _ = pump(conn, conn) }

func expectEcho(t testing.TB, conn net.Conn, text string) {
	t.Helper()
	must(conn.Write([]byte(text)))
	got := make([]byte, len(text))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != text {
		t.Fatalf("echo of %.20q is %.20q, %v", text, got, err)
	}
}

// guest is a second netstack that plays the virtual machine.
type guest struct {
	*channel.Endpoint
	stack   *stack.Stack
	network atomic.Pointer[Network]
	deaf    atomic.Bool
}

func newGuest(t testing.TB, rules netrule.Rules, outside Outside) *guest {
	g := &guest{Endpoint: channel.New(4096, netrule.MTU+header.EthernetMinimumSize, guestMAC)}
	g.LinkEPCapabilities = stack.CapabilityRXChecksumOffload | stack.CapabilityTXChecksumOffload
	g.stack = stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, arp.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	address := tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: toStack(guestAddr).WithPrefix()}
	if g.stack.CreateNIC(nic, ethernet.New(g.Endpoint)) != nil ||
		g.stack.AddProtocolAddress(nic, address, stack.AddressProperties{}) != nil {
		t.Fatal("cannot set the guest up")
	}
	g.stack.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, Gateway: toStack(gatewayAddr), NIC: nic}})
	var sender sync.WaitGroup
	sender.Go(func() {
		for packet := g.ReadContext(t.Context()); packet != nil; packet = g.ReadContext(t.Context()) {
			frame := packet.ToView()
			g.network.Load().Input(frame.AsSlice())
			frame.Release()
			packet.DecRef()
		}
	})
	t.Cleanup(func() {
		sender.Wait()
		g.stack.Destroy()
	})
	g.plugInto(t, Config{Policy: must(rules.Compile()), Outside: outside})
	return g
}

// plugInto gives the guest a new network and cuts it off from the old one, which is how a fork looks to the child.
func (g *guest) plugInto(t testing.TB, cfg Config) *Network {
	var self atomic.Pointer[Network]
	var held [][]byte // what New delivers, as to a paused machine
	cfg.Deliver = func(frame []byte) {
		if self.Load() == nil {
			held = append(held, slices.Clone(frame))
		} else if g.network.Load() == self.Load() {
			g.receive(frame)
		}
	}
	n := New(cfg)
	t.Cleanup(n.Close)
	self.Store(n)
	g.network.Store(n)
	for _, frame := range held {
		g.receive(frame)
	}
	return n
}

func (g *guest) receive(frame []byte) {
	if !g.deaf.Load() {
		packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame)})
		g.InjectInbound(0, packet)
		packet.DecRef()
	}
}

func (g *guest) dial(network, address string) (conn net.Conn, err error) {
	to := netip.MustParseAddrPort(address)
	full := tcpip.FullAddress{NIC: nic, Addr: toStack(to.Addr()), Port: to.Port()}
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	defer cancel()
	if network == "udp" {
		conn, err = gonet.DialUDP(g.stack, nil, &full, ipv4.ProtocolNumber)
	} else {
		conn, err = gonet.DialContextTCP(ctx, g.stack, full, ipv4.ProtocolNumber)
	}
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(time.Now().Add(testTimeout))
}

func (g *guest) counts() (open, udpFlows, inherited int) {
	n := g.network.Load()
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.open, len(n.udpFlows), len(n.inherited)
}

func (g *guest) awaitNoConnections(t testing.TB) {
	t.Helper()
	eventually(t, "all slots are free", func() bool { open, _, _ := g.counts(); return open == 0 })
}

// fromGuest builds a frame as the guest would send it.
func fromGuest(to string, protocol tcpip.TransportProtocolNumber, payload []byte) []byte {
	frame, space := newIPFrame(guestAddr, protocol, len(payload))
	copy(space, payload)
	header.IPv4(frame[header.EthernetMinimumSize:]).
		SetDestinationAddressWithChecksumUpdate(toStack(netip.MustParseAddr(to)))
	return frame
}

func tcpFrame(to string, guestPort uint16, flags header.TCPFlags) []byte {
	segment := make(header.TCP, header.TCPMinimumSize)
	segment.Encode(
		&header.TCPFields{
			SrcPort:    guestPort,
			DstPort:    80,
			AckNum:     77,
			DataOffset: header.TCPMinimumSize,
			Flags:      flags,
			WindowSize: 1000,
		},
	)
	return fromGuest(to, header.TCPProtocolNumber, segment)
}

func udpFrame(to string, port uint16, data []byte) []byte {
	datagram := append(make(header.UDP, header.UDPMinimumSize), data...)
	datagram.Encode(&header.UDPFields{SrcPort: 4000, DstPort: port, Length: uint16(len(datagram))})
	return fromGuest(to, header.UDPProtocolNumber, datagram)
}

func pingFrame(to string) []byte {
	return fromGuest(to, header.ICMPv4ProtocolNumber, []byte("\x08\x00\x00\x00idsqhello"))
}

func arpFrame(target string) []byte {
	return slices.Concat(
		[]byte("\xff\xff\xff\xff\xff\xff"+guestMAC+"\x08\x06\x00\x01\x08\x00\x06\x04\x00\x01"+guestMAC),
		guestAddr.AsSlice(),
		make([]byte, 6),
		netip.MustParseAddr(target).AsSlice(),
	)
}
