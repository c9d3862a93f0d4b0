package network

import (
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	guestMAC   = tcpip.LinkAddress("\x5a\x94\xef\xe4\x0c\x02")
	gatewayMAC = tcpip.LinkAddress("\x5a\x94\xef\xe4\x0c\x01")

	maxIPPayload  = netrule.MTU - header.IPv4MinimumSize
	maxUDPPayload = maxIPPayload - header.UDPMinimumSize
)

func fromStack(addr tcpip.Address) netip.Addr { return netip.AddrFrom4(addr.As4()) }
func toStack(addr netip.Addr) tcpip.Address   { return tcpip.AddrFrom4(addr.As4()) }

func flowOf(ip header.IPv4, transport header.Transport) flowID {
	remote := netip.AddrPortFrom(fromStack(ip.DestinationAddress()), transport.DestinationPort())
	return flowID{transport.SourcePort(), remote}
}

func addressToGuest(frame header.Ethernet, protocol tcpip.NetworkProtocolNumber) {
	frame.Encode(&header.EthernetFields{SrcAddr: gatewayMAC, DstAddr: guestMAC, Type: protocol})
}

// newIPFrame returns a frame for the guest, and the part of it that the caller fills in.
func newIPFrame(from netip.Addr, protocol tcpip.TransportProtocolNumber, size int) (frame, payload []byte) {
	frame = make([]byte, header.EthernetMinimumSize+header.IPv4MinimumSize+size)
	addressToGuest(frame, header.IPv4ProtocolNumber)
	ip := header.IPv4(frame[header.EthernetMinimumSize:])
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip)), TTL: 64, Protocol: uint8(protocol),
		SrcAddr: toStack(from), DstAddr: toStack(guestAddr),
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return frame, ip.Payload()
}

func isOurs(addr netip.Addr) bool { return addr == gatewayAddr || addr == hostAddr }

func (n *Network) inputARP(request header.ARP) {
	if !request.IsValid() || request.Op() != header.ARPRequest ||
		!isOurs(netip.AddrFrom4([4]byte(request.ProtocolAddressTarget()))) {
		return
	}
	frame := make([]byte, header.EthernetMinimumSize+header.ARPSize)
	addressToGuest(frame, header.ARPProtocolNumber)
	reply := header.ARP(frame[header.EthernetMinimumSize:])
	reply.SetIPv4OverEthernet()
	reply.SetOp(header.ARPReply)
	copy(reply.HardwareAddressSender(), gatewayMAC)
	copy(reply.ProtocolAddressSender(), request.ProtocolAddressTarget())
	copy(reply.HardwareAddressTarget(), request.HardwareAddressSender())
	copy(reply.ProtocolAddressTarget(), request.ProtocolAddressSender())
	n.deliver(frame)
}

// inputICMP answers a ping of the gateway. Others fail at once: sending them on would take privileges.
func (n *Network) inputICMP(ip header.IPv4) {
	request := header.ICMPv4(ip.Payload())
	if len(request) < header.ICMPv4MinimumSize || len(request) > maxIPPayload || request.Type() != header.ICMPv4Echo {
		return
	}
	to := fromStack(ip.DestinationAddress())
	if !isOurs(to) {
		n.sendUnreachable(ip, header.ICMPv4AdminProhibited)
		return
	}
	n.sendICMP(to, header.ICMPv4EchoReply, 0, [4]byte(request[4:]), request.Payload())
}

// quote is the part of a packet by which the guest finds the socket that an ICMP error concerns.
func quote(ip header.IPv4) header.IPv4 {
	return ip[:int(ip.HeaderLength())+header.ICMPv4MinimumErrorPayloadSize]
}

func (n *Network) sendUnreachable(about header.IPv4, code header.ICMPv4Code) {
	n.sendICMP(gatewayAddr, header.ICMPv4DstUnreachable, code, [4]byte{}, quote(about))
}

func (n *Network) sendICMP(from netip.Addr, kind header.ICMPv4Type, code header.ICMPv4Code, rest [4]byte, data []byte) {
	frame, payload := newIPFrame(from, header.ICMPv4ProtocolNumber, header.ICMPv4MinimumSize+len(data))
	icmp := header.ICMPv4(payload)
	icmp.SetType(kind)
	icmp.SetCode(code)
	copy(icmp[4:], rest[:]) // of the header
	copy(icmp.Payload(), data)
	icmp.SetChecksum(^checksum.Checksum(icmp, 0))
	n.deliver(frame)
}

// sendUDP leaves the checksum zero, which over IPv4 means that there is none.
func (n *Network) sendUDP(id flowID, data []byte) {
	if len(data) > maxUDPPayload {
		return
	}
	frame, payload := newIPFrame(id.remote.Addr(), header.UDPProtocolNumber, header.UDPMinimumSize+len(data))
	udp := header.UDP(payload)
	udp.Encode(&header.UDPFields{SrcPort: id.remote.Port(), DstPort: id.guestPort, Length: uint16(len(udp))})
	copy(udp.Payload(), data)
	n.deliver(frame)
}

// sendTCP sends a segment that belongs to no connection of ours, with the given number of zeros as data.
func (n *Network) sendTCP(id flowID, flags header.TCPFlags, seq uint32, zeros int) {
	frame, payload := newIPFrame(id.remote.Addr(), header.TCPProtocolNumber, header.TCPMinimumSize+zeros)
	tcp := header.TCP(payload)
	tcp.Encode(&header.TCPFields{
		SrcPort: id.remote.Port(), DstPort: id.guestPort, SeqNum: seq, DataOffset: header.TCPMinimumSize, Flags: flags,
	})
	from, to := toStack(id.remote.Addr()), toStack(guestAddr)
	pseudo := header.PseudoHeaderChecksum(header.TCPProtocolNumber, from, to, uint16(len(tcp)))
	tcp.SetChecksum(^checksum.Checksum(tcp, pseudo))
	n.deliver(frame)
}
