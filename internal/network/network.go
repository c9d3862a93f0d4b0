// Package network is a guest's way to the outside: a user-mode gateway that takes Ethernet frames, judges each
// destination by a Policy, and carries what is allowed over ordinary host sockets. It also publishes guest ports
// on the host's loopback.
//
// ARP, ICMP, UDP and resets are answered frame by frame. TCP runs on a gVisor netstack that is made for the first
// connection, so a guest that opens none costs no goroutine.
//
// Lock order: Network.mu, then refusalLog.mu; every other mutex is a leaf. None is held across Config.Deliver, a
// dial, or a netstack call that can send a packet.
package network

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
)

var (
	guestAddr   = netip.MustParseAddr(netrule.GuestAddr)
	gatewayAddr = netip.MustParseAddr(netrule.GatewayAddr)
	hostAddr    = netip.MustParseAddr(netrule.HostAddr)
)

// Limits for one guest. docs/network.md states them.
const (
	maxConnections  = 1024
	wideConnections = 32 // how many at a time get wideBuffer rather than narrowBuffer
	wideBuffer      = 1 << 20
	narrowBuffer    = 128 << 10
	maxUDPFlows     = 256
	maxQueries      = 128
	maxLearnt       = 4096
	maxInherited    = 2 * maxConnections
	maxRefusals     = 64

	dialTimeout   = 30 * time.Second
	lookupTimeout = 10 * time.Second
	udpIdle       = 2 * time.Minute
)

// Config describes one guest's network.
type Config struct {
	// Policy is nil for the default rules.
	Policy *netrule.Policy
	// Secrets has those that the policy names. It may be nil if that names none.
	Secrets *secret.Store
	// Deliver hands a frame to the guest. It must not block or keep the frame, and is also called from within
	// New and Input.
	Deliver func(frame []byte)
	// Inherit is what the guest's parent captured, or zero for a freshly booted guest.
	Inherit State
	// Outside is zero for the real host.
	Outside Outside
	// Failed is told of a panic, after which the network should be closed. It must not wait for that.
	Failed func(error)
}

// Network is the gateway of one guest.
type Network struct {
	policy  *netrule.Policy
	secrets *secret.Store
	deliver func([]byte)
	outside Outside
	failed  func(error)

	ctx     context.Context // ends on Close
	cancel  context.CancelFunc
	workers sync.WaitGroup // joined only through enter
	closing sync.Once

	refusals refusalLog
	queries  *semaphore.Weighted

	mu          sync.Mutex // guards the rest
	closed      bool
	engine      *engine
	connections map[flowID]*connection
	open, wide  int // connections that hold a slot, and those among them with wide buffers
	udpFlows    map[flowID]*udpFlow
	learnt      []binding             // shared with captures: elements are never overwritten
	latest      map[netip.Addr]string // the name that was last looked up for an address, if there is a proxy
	inherited   map[flowID]uint32     // the parent's connections that the guest may still believe in
	resetTimer  *time.Timer
}

// flowID names a conversation. The guest has only one address.
type flowID struct {
	guestPort uint16
	remote    netip.AddrPort
}

// New makes a guest's network, and starts to reset the connections that the guest inherited.
func New(cfg Config) *Network {
	n := &Network{
		policy: cmp.Or(cfg.Policy, &netrule.Policy{}), failed: cfg.Failed, outside: cfg.Outside.withDefaults(),
		queries: semaphore.NewWeighted(maxQueries), udpFlows: map[flowID]*udpFlow{}, learnt: cfg.Inherit.learnt,
		secrets: cfg.Secrets,
	}
	n.deliver = func(frame []byte) { // netstack's own goroutines call it too
		defer fault.Recover(n.failed)
		cfg.Deliver(frame)
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.inherit(cfg.Inherit.flows)
	return n
}

// Input takes one Ethernet frame from the guest, and does not keep it. Frames that make no sense are dropped.
func (n *Network) Input(frame []byte) {
	if len(frame) < header.EthernetMinimumSize || !n.enter() {
		return
	}
	defer n.workers.Done()
	defer fault.Recover(n.failed)
	payload := frame[header.EthernetMinimumSize:]
	switch header.Ethernet(frame).Type() {
	case header.ARPProtocolNumber:
		n.inputARP(payload)
	case header.IPv4ProtocolNumber:
		n.inputIP(payload)
	}
}

func (n *Network) inputIP(ip header.IPv4) {
	if !ip.IsValid(len(ip)) || ip.More() || ip.FragmentOffset() != 0 || fromStack(ip.SourceAddress()) != guestAddr {
		return
	}
	ip = ip[:ip.TotalLength()]
	switch ip.TransportProtocol() {
	case header.TCPProtocolNumber:
		n.inputTCP(ip)
	case header.UDPProtocolNumber:
		n.inputUDP(ip)
	case header.ICMPv4ProtocolNumber:
		n.inputICMP(ip)
	}
}

// enter makes Close wait for a matching workers.Done. It reports false once Close has begun.
func (n *Network) enter() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.closed {
		n.workers.Add(1)
	}
	return !n.closed
}

// spawn starts a worker from within another.
func (n *Network) spawn(work func()) {
	n.workers.Go(func() {
		defer fault.Recover(n.failed)
		work()
	})
}

// Close resets every connection, and returns once all sockets are closed and Deliver will not be called again.
func (n *Network) Close() {
	n.closing.Do(func() {
		n.mu.Lock()
		n.closed = true
		engine := n.engine
		if n.resetTimer != nil {
			n.resetTimer.Stop()
		}
		n.mu.Unlock()
		n.cancel()
		if engine != nil {
			engine.destroy(n.workers.Wait)
		}
		n.workers.Wait()

		n.mu.Lock()
		defer n.mu.Unlock()
		n.engine = nil
	})
}
