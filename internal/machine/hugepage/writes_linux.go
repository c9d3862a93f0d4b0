package hugepage

import (
	"cmp"
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

const (
	maxPoll = time.Second
	// Polls take at most one part in pollShare of the time.
	pollShare = 30
	// A guest is busy if it faults this often between two polls.
	busyFaults = 16
	// A burst of fewer faults than this is left alone, so that a short command costs no memory.
	graceFaults = 512
	// After that, its pages are looked at each time that it has made this many more.
	scanFaults = 64
	// A huge page is copied whole once this many of its small pages have been.
	writtenPages = 32
	// A guest that writes this many between two scans is taken to be going through its memory in order.
	sweptPages = 48
	maxAhead   = 4
	// faultsPerCopy bounds the memory that all this can cost: one huge page for so many faults.
	faultsPerCopy = 32
)

// pollCost is the least time that counting a space's faults has taken.
var pollCost atomic.Int64

// activeKeepers counts those whose guest has worked within maxPoll.
var activeKeepers atomic.Int64

// pollAfter is the wait before the next poll of a guest that has been quiet for so long. It is longer on a slow host,
// and on one with more than two active guests for each core, so that polls never take much of it.
func pollAfter(quiet time.Duration) time.Duration {
	least := min(max(time.Duration(pollCost.Load()*pollShare), time.Millisecond), 20*time.Millisecond)
	crowding := max(activeKeepers.Load()/int64(2*runtime.NumCPU()), 1)
	return min(max(min(quiet/2, maxPoll), least)*time.Duration(crowding), maxPoll)
}

// writeWatch is what is known of the guest's writes since the last fork.
type writeWatch struct {
	faults   int // at the last poll; negative before the first
	lastBusy time.Time
	unseen   int // faults in this burst since the last scan
	scanAt   int // the value of unseen that calls for a scan
	credit   int // faults that have yet to pay for a copy
	own      map[int]int
	copied   map[int]bool
}

func newWriteWatch() writeWatch { return writeWatch{faults: -1} }

// followWrites copies the huge pages in which a busy guest is faulting. The kernel does not say where a fault was,
// so they are found by which have gained pages of their own.
func (k *Keeper) followWrites() (busy bool, _ error) {
	w, start := &k.writes, time.Now()
	faults, err := k.faults()
	if err != nil {
		return false, err
	}
	if cost, least := int64(time.Since(start)), pollCost.Load(); least == 0 || cost < least {
		pollCost.Store(cost)
	}
	fresh, first := faults-w.faults, w.faults < 0
	if w.faults = faults; first || fresh < busyFaults {
		return false, nil
	}
	if start.Sub(w.lastBusy) > maxPoll {
		w.unseen, w.credit, w.scanAt = 0, 0, graceFaults
	}
	w.lastBusy, w.unseen, w.credit = start, w.unseen+fresh, w.credit+fresh
	if w.unseen < w.scanAt {
		return true, nil
	}
	w.unseen = 0
	pages, err := k.openPagemap()
	if err != nil {
		return true, err
	}
	defer pages.Close()
	wanted, looked, err := w.scan(pages)
	// Looking at a huge page costs about as much as a fault.
	w.scanAt = max(scanFaults, 2*looked)
	for _, index := range wanted {
		if err != nil || w.credit < faultsPerCopy {
			break
		}
		var copied bool
		if copied, err = k.collapseIf(pages, index, func(c census) bool { return c.shared > 0 }); copied {
			w.credit -= faultsPerCopy
			w.copied[index] = true
		}
	}
	return true, err
}

// scan lists the huge pages that are worth copying, the best first, and counts those that it looked at.
func (w *writeWatch) scan(pages pagemap) (wanted []int, looked int, _ error) {
	split, err := pages.split(0, pages.count)
	if err != nil {
		return nil, 0, err
	}
	if w.copied == nil {
		w.copied = map[int]bool{}
	}
	before, gains := w.own, map[int]int{}
	w.own = make(map[int]int, len(split))
	var ahead []int
	for _, index := range split {
		c, err := pages.census(index)
		if err != nil {
			return nil, 0, err
		}
		w.own[index], gains[index] = c.own, c.own-before[index]
		if gains[index] > 0 && c.own >= writtenPages && c.shared > 0 {
			wanted = append(wanted, index)
		}
		if gains[index] >= sweptPages && before != nil {
			ahead = append(ahead, w.ahead(index, -1, pages.count)...)
			ahead = append(ahead, w.ahead(index, +1, pages.count)...)
		}
	}
	slices.SortStableFunc(wanted, func(a, b int) int { return cmp.Compare(gains[b], gains[a]) })
	return append(wanted, ahead...), len(split), nil
}

// ahead guesses which huge pages a sweep in one direction reaches next: as many as it has left copied behind it.
func (w *writeWatch) ahead(index, step, count int) (next []int) {
	for n := 1; n <= maxAhead && w.copied[index-n*step]; n++ {
		if at := index + n*step; at >= 0 && at < count {
			next = append(next, at)
		}
	}
	return next
}
