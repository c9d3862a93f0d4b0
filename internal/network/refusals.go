package network

import (
	"slices"
	"sync"
	"time"
)

// Refusal is something that the guest asked for and did not get. Its text is safe to print.
type Refusal struct {
	Protocol string    `json:"protocol"`       // tcp, udp or dns
	Target   string    `json:"target"`         // address and port, or the name looked up
	Name     string    `json:"name,omitempty"` // the allowed name that resolved to the address, if any
	Reason   string    `json:"reason"`
	Count    int       `json:"count"`
	Last     time.Time `json:"last"`
}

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
