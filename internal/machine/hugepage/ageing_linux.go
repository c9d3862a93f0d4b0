package hugepage

import (
	"sync"
	"time"
)

const (
	// All Keepers of a process together age memory for at most one part in ageingShare of the time.
	ageingShare = 20
	ageingSlice = 5 * time.Millisecond
	// A pass starts this long after a fork. Each that finds nothing to do doubles the wait, up to the limit.
	firstPassAfter = time.Second
	maxPassAfter   = 32 * time.Second
)

// budget lets one user work at a time, and then has all of them rest.
type budget struct {
	mu    sync.Mutex
	taken bool
	until time.Time
}

var ageingBudget budget

// spend calls work unless it is too soon. Either way it returns how long to wait before trying again.
func (b *budget) spend(work func()) time.Duration {
	const maxRest = time.Minute // the process may have been stopped in the middle
	b.mu.Lock()
	start := time.Now()
	if b.taken || start.Before(b.until) {
		b.mu.Unlock()
		return maxPoll
	}
	b.taken = true
	b.mu.Unlock()
	work()
	b.mu.Lock()
	defer b.mu.Unlock()
	rest := min((ageingShare-1)*time.Since(start), maxRest)
	b.taken, b.until = false, time.Now().Add(rest)
	return rest
}

// ageing is the progress of passes over the memory that collapse what nothing shares.
type ageing struct {
	due      time.Time
	interval time.Duration
	next     int // the huge page at which the pass goes on
}

func newAgeing() ageing { return ageing{due: time.Now().Add(firstPassAfter), interval: firstPassAfter} }

// age does a slice of a pass if one is due, and says how long the next can wait.
func (k *Keeper) age() time.Duration {
	a := &k.ageing
	if time.Now().Before(a.due) {
		return maxPoll
	}
	var err error
	rest := ageingBudget.spend(func() { err = k.ageSlice() })
	if err == nil && a.next < k.count {
		return min(rest, maxPoll)
	}
	a.next, a.due, a.interval = 0, time.Now().Add(a.interval), min(2*a.interval, maxPassAfter)
	return maxPoll
}

func unshared(c census) bool { return c.own == smallPages }

func (k *Keeper) ageSlice() error {
	const window = 64 // huge pages in one scan
	a, start := &k.ageing, time.Now()
	pages, err := k.openPagemap()
	if err != nil {
		return err
	}
	defer pages.Close()
	for a.next < k.count && time.Since(start) < ageingSlice {
		end := min(a.next+window, k.count)
		split, err := pages.split(a.next, end)
		if err != nil {
			return err
		}
		for _, index := range split {
			collapsed, err := k.collapseIf(pages, index, unshared)
			if collapsed {
				a.interval = firstPassAfter
			}
			if a.next = index + 1; err != nil || time.Since(start) >= ageingSlice {
				return err
			}
		}
		a.next = end
	}
	return nil
}
