package network

import (
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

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
