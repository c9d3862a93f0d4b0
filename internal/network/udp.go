package network

import (
	"context"
	"errors"
	"net"
	"slices"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// udpSendWait is how long a full host socket may hold up the guest before a datagram is dropped.
const udpSendWait = 50 * time.Millisecond

// udpFlow is a connected host socket, so only the address that was judged can answer.
type udpFlow struct {
	conn net.Conn
	used time.Time // guarded by Network.mu
}

func (n *Network) inputUDP(ip header.IPv4) {
	udp := header.UDP(ip.Payload())
	if len(udp) < header.UDPMinimumSize || udp.Length() < header.UDPMinimumSize || int(udp.Length()) > len(udp) {
		return
	}
	id, data := flowOf(ip, udp), udp[:udp.Length()].Payload()
	if id.remote == dnsServer {
		n.inputDNS(id, data)
		return
	}
	flow := n.useUDP(id)
	if flow == nil {
		flow = n.openUDP(id, ip)
	}
	if flow == nil {
		n.sendUnreachable(ip, header.ICMPv4PortUnreachable)
		return
	}
	_ = flow.conn.SetWriteDeadline(time.Now().Add(udpSendWait)) // if it is closed, so says Write
	if _, err := flow.conn.Write(data); errors.Is(err, syscall.ECONNREFUSED) {
		n.sendUnreachable(ip, header.ICMPv4PortUnreachable)
	}
}

// useUDP returns a flow, if it is open, and puts off its expiry.
func (n *Network) useUDP(id flowID) *udpFlow {
	n.mu.Lock()
	defer n.mu.Unlock()
	flow := n.udpFlows[id]
	if flow != nil {
		flow.used = time.Now()
		_ = flow.conn.SetReadDeadline(flow.used.Add(udpIdle)) // if it is closed, so says Read
	}
	return flow
}

// openUDP dials on the caller's goroutine: connecting a UDP socket waits for nothing.
func (n *Network) openUDP(id flowID, first header.IPv4) *udpFlow {
	target, ok := n.route("udp", id.remote)
	if !ok {
		return nil
	}
	conn, err := n.outside.Dial(n.ctx, "udp", target)
	if err != nil {
		return nil
	}
	flow := &udpFlow{conn: conn}
	if displaced := n.addUDP(id, flow); displaced != nil {
		displaced.conn.Close()
	}
	n.useUDP(id)
	quoted := slices.Clone(quote(first))
	n.spawn(func() { n.relayUDP(id, flow, quoted) })
	return flow
}

// addUDP returns the flow that had to make room, if any. Refusing the new one would stall programs that take a
// new port for each request.
func (n *Network) addUDP(id flowID, flow *udpFlow) (displaced *udpFlow) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if displaced = n.udpFlows[id]; displaced == nil && len(n.udpFlows) == maxUDPFlows {
		var oldest flowID
		for otherID, other := range n.udpFlows {
			if displaced == nil || other.used.Before(displaced.used) {
				oldest, displaced = otherID, other
			}
		}
		delete(n.udpFlows, oldest)
	}
	n.udpFlows[id] = flow
	return displaced
}

func (n *Network) relayUDP(id flowID, flow *udpFlow, quoted header.IPv4) {
	defer flow.conn.Close()
	defer context.AfterFunc(n.ctx, func() { flow.conn.Close() })()
	buf := copyPool.Get().(*[busyCopyBuffer]byte)
	defer copyPool.Put(buf)
	for {
		count, err := flow.conn.Read(buf[:])
		if errors.Is(err, syscall.ECONNREFUSED) {
			n.sendUnreachable(quoted, header.ICMPv4PortUnreachable)
			continue
		}
		if err != nil {
			break
		}
		n.useUDP(id)
		n.sendUDP(id, buf[:count])
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.udpFlows[id] == flow {
		delete(n.udpFlows, id)
	}
}
