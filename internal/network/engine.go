package network

import (
	"fmt"
	"sync"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const nic tcpip.NICID = 1

// engine is a netstack that plays every remote end of a guest's TCP connections, and is that stack's link.
type engine struct {
	*channel.Endpoint // for the link's bookkeeping only: WritePackets bypasses its queue
	stack             *stack.Stack
	deliver           func([]byte)
	handshakeBegun    chan struct{} // never closed; holds at most one signal
}

var framePool = sync.Pool{New: func() any { return new([header.EthernetMinimumSize + netrule.MTU]byte) }}

func newEngine(deliver func([]byte), accept func(*tcp.ForwarderRequest)) (*engine, error) {
	e := &engine{Endpoint: channel.New(0, netrule.MTU, ""), deliver: deliver, handshakeBegun: make(chan struct{}, 1)}
	e.LinkEPCapabilities = stack.CapabilityRXChecksumOffload | stack.CapabilityTXChecksumOffload
	// With loopback let in, it is the policy that refuses it, and the refusal is recorded.
	ip := ipv4.NewProtocolWithOptions(ipv4.Options{AllowExternalLoopbackTraffic: true})
	e.stack = stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ip},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol},
	})
	set := func(option tcpip.SettableTransportProtocolOption) tcpip.Error {
		return e.stack.SetTransportProtocolOption(tcp.ProtocolNumber, option)
	}
	for _, err := range []tcpip.Error{
		set(new(tcpip.TCPSACKEnabled(true))),
		// RACK takes a guest that was not scheduled for a moment to have lost packets.
		set(new(tcpip.TCPRecovery(0))),
		// The link holds no old duplicates to wait out.
		set(new(tcpip.TCPTimeWaitTimeoutOption(0))),
		set(new(tcpip.TCPModerateReceiveBufferOption(true))), // so that the window scale suits wideBuffer
		set(&tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: narrowBuffer, Max: wideBuffer}),
		set(&tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: narrowBuffer, Max: wideBuffer}),
		e.stack.CreateNIC(nic, e),
		e.stack.SetPromiscuousMode(nic, true),
		e.stack.SetSpoofing(nic, true),
	} {
		if err != nil {
			e.stack.Destroy()
			return nil, fmt.Errorf("set up netstack: %s", err)
		}
	}
	e.stack.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}})
	// Twice the limit, so that a connection past it is refused by accept and not silently dropped.
	forwarder := tcp.NewForwarder(e.stack, narrowBuffer, 2*maxConnections, accept)
	e.stack.SetTransportProtocolHandler(tcp.ProtocolNumber, forwarder.HandlePacket)
	return e, nil
}

func (e *engine) input(ip header.IPv4) {
	packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(ip)})
	e.InjectInbound(header.IPv4ProtocolNumber, packet)
	packet.DecRef()
}

// WritePackets sends the stack's packets to the guest, on the goroutine that made them.
func (e *engine) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	space := framePool.Get().(*[header.EthernetMinimumSize + netrule.MTU]byte)
	defer framePool.Put(space)
	addressToGuest(space[:], header.IPv4ProtocolNumber)
	for _, packet := range packets.AsSlice() {
		frame := space[:header.EthernetMinimumSize]
		for _, part := range packet.AsSlices() {
			frame = append(frame, part...)
		}
		e.deliver(frame)
		segment := header.TCP(packet.TransportHeader().Slice())
		if len(segment) >= header.TCPMinimumSize && segment.Flags().Contains(header.TCPFlagSyn) {
			select {
			case e.handshakeBegun <- struct{}{}:
			default:
			}
		}
	}
	return packets.Len(), nil
}

// destroy tears the stack down once wait, which waits for its users, has returned. A user in a handshake returns
// only when its endpoint is aborted, and may make that endpoint after a sweep; its SYN-ACK then prompts another.
func (e *engine) destroy(wait func()) {
	idle := make(chan struct{})
	go func() {
		wait()
		close(idle)
	}()
	for {
		for _, endpoint := range e.stack.RegisteredEndpoints() {
			endpoint.Abort()
		}
		select {
		case <-e.handshakeBegun:
		case <-idle:
			e.stack.Destroy()
			return
		}
	}
}
