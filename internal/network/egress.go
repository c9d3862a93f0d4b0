package network

import (
	"net/netip"
	"slices"
)

// opening says which address rules open a closed range. A name never does: its owner chooses where it points.
type opening int

const (
	never     opening = iota
	byAddress         // only a rule for that one address
	bySubnet          // a rule that lies within the range, so that 0.0.0.0/0 still means the public internet
)

type closedRange struct {
	prefix netip.Prefix
	kind   string
	opens  opening
}

// closedRanges is searched in order, so a range comes before any that contains it.
var closedRanges = []closedRange{
	{netip.MustParsePrefix("192.168.127.0/24"), "sandbox network address", never},
	{netip.MustParsePrefix("127.0.0.0/8"), "loopback address", never},
	{netip.MustParsePrefix("0.0.0.0/8"), "reserved address", never},
	{netip.MustParsePrefix("224.0.0.0/4"), "multicast address", never},
	{netip.MustParsePrefix("240.0.0.0/4"), "reserved address", never},
	{netip.MustParsePrefix("169.254.169.254/32"), "metadata address", byAddress},
	{netip.MustParsePrefix("100.100.100.200/32"), "metadata address", byAddress}, // Alibaba Cloud
	{netip.MustParsePrefix("168.63.129.16/32"), "metadata address", byAddress},   // Azure
	{netip.MustParsePrefix("192.0.0.0/24"), "reserved address", byAddress},
	{netip.MustParsePrefix("169.254.0.0/16"), "link-local address", byAddress},
	{netip.MustParsePrefix("10.0.0.0/8"), "private address", bySubnet},
	{netip.MustParsePrefix("172.16.0.0/12"), "private address", bySubnet},
	{netip.MustParsePrefix("192.168.0.0/16"), "private address", bySubnet},
	{netip.MustParsePrefix("198.18.0.0/15"), "private address", bySubnet},
	{netip.MustParsePrefix("100.64.0.0/10"), "carrier-grade NAT address", bySubnet},
}

var hostLoopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func closedRangeOf(addr netip.Addr) (closedRange, bool) {
	for _, closed := range closedRanges {
		if closed.prefix.Contains(addr) {
			return closed, true
		}
	}
	return closedRange{}, false
}

// route returns the address to dial for the guest's destination, or records a refusal.
func (n *Network) route(protocol string, to netip.AddrPort) (netip.AddrPort, bool) {
	if reason := n.objection(to); reason != "" {
		n.refuse(protocol, to, reason)
		return netip.AddrPort{}, false
	}
	if to.Addr() == hostAddr {
		return netip.AddrPortFrom(hostLoopback, to.Port()), true
	}
	return to, true
}

// objection says why the guest may not reach a destination, and is empty if it may.
func (n *Network) objection(to netip.AddrPort) string {
	if to.Addr() == hostAddr {
		switch {
		case !slices.Contains(n.policy.hostPorts, to.Port()):
			return "host port is not allowed"
		case published.has(to.Port()):
			return "host port is published by a sandbox"
		}
		return ""
	}
	closed, isClosed := closedRangeOf(to.Addr())
	switch {
	case isClosed && closed.opens == never:
		return closed.kind
	case n.policy.allowsAddr(to, 32):
		return ""
	case isClosed && (closed.opens == byAddress || !n.policy.allowsAddr(to, closed.prefix.Bits())):
		return closed.kind
	case n.policy.deny && !n.policy.allowsAddr(to, 0) && !n.allowedByName(to):
		return "no egress rule allows it"
	}
	own, err := n.outside.HostAddrs()
	switch {
	case err != nil:
		return "the host's own addresses cannot be listed"
	case slices.Contains(own, to.Addr()):
		return "the host's own address"
	}
	return ""
}

// binding records that the gateway gave the guest an address for an allowed name.
type binding struct {
	Name string     `json:"name"`
	Addr netip.Addr `json:"addr"`
}

// learn remembers an answer. Bindings do not expire, because programs keep addresses far longer than their TTL
// and a checkpoint keeps them for ever; the oldest make room for new ones.
func (n *Network) learn(b binding) {
	n.mu.Lock()
	defer n.mu.Unlock()
	// One that is near to being pushed out is added again.
	if slices.Contains(n.learnt[max(0, len(n.learnt)-maxLearnt/2):], b) {
		return
	}
	n.learnt = append(n.learnt[max(0, len(n.learnt)+1-maxLearnt):], b)
}

func (n *Network) bindings() []binding {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.learnt
}

func (n *Network) allowedByName(to netip.AddrPort) bool {
	return slices.ContainsFunc(n.bindings(), func(b binding) bool {
		return b.Addr == to.Addr() && n.policy.allowsName(b.Name, to.Port())
	})
}

func (n *Network) refuse(protocol string, to netip.AddrPort, reason string) {
	refusal := Refusal{Protocol: protocol, Target: to.String(), Reason: reason}
	if to.Addr() == hostAddr {
		refusal.Name = HostName
	}
	for _, b := range n.bindings() {
		if b.Addr == to.Addr() {
			refusal.Name = b.Name
		}
	}
	n.refusals.add(refusal)
}
