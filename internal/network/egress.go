package network

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

var hostLoopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// route returns the address to dial for the guest's destination, or records a refusal.
func (n *Network) route(protocol string, to netip.AddrPort) (netip.AddrPort, bool) {
	if protocol == "tcp" && n.isStandIn(to) {
		return to, true
	}
	if reason := n.denyReason(to); reason != "" {
		n.refuse(protocol, to, reason)
		return netip.AddrPort{}, false
	}
	if to.Addr() == hostAddr {
		return netip.AddrPortFrom(hostLoopback, to.Port()), true
	}
	return to, true
}

// denyReason says why the guest may not reach a destination, and is empty if it may.
func (n *Network) denyReason(to netip.AddrPort) string {
	reason, checkOwn := n.policy.DenyReason(to, n.allowedByName)
	if reason == "" && to.Addr() == hostAddr && published.has(to.Port()) {
		return "host port is published by a sandbox"
	} else if !checkOwn {
		return reason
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
	if n.outside.Proxy != nil {
		if n.latest == nil || len(n.latest) == maxLearnt {
			n.latest = map[netip.Addr]string{}
		}
		n.latest[b.Addr] = b.Name
	}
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
		return b.Addr == to.Addr() && n.policy.AllowsName(b.Name, to.Port())
	})
}

func (n *Network) refuse(protocol string, to netip.AddrPort, reason string) {
	refusal := Refusal{Protocol: protocol, Target: to.String(), Reason: reason}
	if to.Addr() == hostAddr {
		refusal.Name = netrule.HostName
	}
	for _, b := range n.bindings() {
		if b.Addr == to.Addr() {
			refusal.Name = b.Name
		}
	}
	n.refusals.add(refusal)
}

func (n *Network) refuseFor(name string, to netip.AddrPort, reason string) {
	n.refusals.add(Refusal{Protocol: "tcp", Target: to.String(), Name: name, Reason: reason})
}

// Refusal is something that the guest asked for and did not get. Its text is safe to print.
type Refusal = types.Refusal

type refusalLog struct {
	mu      sync.Mutex
	entries []Refusal
}

func (l *refusalLog) add(r Refusal) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.Count, r.Last = 1, time.Now()
	same := slices.IndexFunc(l.entries, func(old Refusal) bool {
		return old.Protocol == r.Protocol && old.Target == r.Target && old.Reason == r.Reason
	})
	if same >= 0 {
		r.Count += l.entries[same].Count
		l.entries = slices.Delete(l.entries, same, same+1)
	} else if len(l.entries) == maxRefusals {
		l.entries = slices.Delete(l.entries, 0, 1)
	}
	l.entries = append(l.entries, r)
}

// Refusals returns the latest distinct refusals, oldest first.
func (n *Network) Refusals() []Refusal {
	n.refusals.mu.Lock()
	defer n.refusals.mu.Unlock()
	return slices.Clone(n.refusals.entries)
}
