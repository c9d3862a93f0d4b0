package hugepage

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// errForked ends a round of work whose findings a fork has outdated.
var errForked = errors.New("the memory was forked")

// Keeper looks after one space's memory until the space ends. The methods of a nil Keeper do nothing.
type Keeper struct {
	region

	changing sync.Mutex // guards the next two fields, and is held around each change to the memory
	forks    int        // begun
	forking  int        // begun and not done

	schedule sync.Mutex // guards the next three fields
	active   time.Time  // when the guest was last seen, or expected, to work
	counted  bool       // in activeKeepers
	timer    *time.Timer

	// The goroutine in run has these to itself.
	forksSeen int
	writes    writeWatch
	ageing    ageing
}

// New returns nil unless the memory is in a space.
func New(mapping space.Mapping, size int64) *Keeper {
	k := newKeeper(mapping, size)
	if k != nil && collapses() {
		k.timer = time.NewTimer(maxPoll)
		go k.run()
	}
	return k
}

func newKeeper(mapping space.Mapping, size int64) *Keeper {
	if filemem.Of(mapping) != nil { // which locating would map
		return nil
	}
	host, base := space.Locate(mapping)
	s, ok := host.(*space.Space)
	if !ok {
		return nil
	}
	k := &Keeper{region: region{s, base, int(size / Size)}}
	k.startOver()
	return k
}

func (k *Keeper) startOver() { k.writes, k.ageing = newWriteWatch(), newAgeing() }

// Expect says that the guest is about to work, so that its writes are noticed soon.
func (k *Keeper) Expect() {
	if k == nil || k.timer == nil {
		return
	}
	k.schedule.Lock()
	defer k.schedule.Unlock()
	// A timer that is about to fire is left alone, or a stream of requests would put it off for ever.
	if time.Since(k.active) > 2*pollAfter(0) {
		k.active = time.Now()
		k.countActive(k.space.Err() == nil) // after the end, nothing would take it off the count
		k.timer.Reset(pollAfter(0))
	}
}

// countActive needs schedule.
func (k *Keeper) countActive(active bool) {
	if active && !k.counted {
		activeKeepers.Add(1)
	} else if !active && k.counted {
		activeKeepers.Add(-1)
	}
	k.counted = active
}

// Forking must surround each fork of the memory. It waits for at most one collapse, and no other starts until done.
func (k *Keeper) Forking() (done func()) {
	if k == nil {
		return func() {}
	}
	k.changing.Lock()
	defer k.changing.Unlock()
	k.forks++
	k.forking++
	return func() {
		k.changing.Lock()
		defer k.changing.Unlock()
		k.forking--
	}
}

// Discard frees a range of whole huge pages, which the caller has checked. They then read as zeros.
func (k *Keeper) Discard(offset, length int64) error {
	first, end := int(offset/Size), int((offset+length)/Size)
	if k == nil {
		return nil
	}
	k.changing.Lock()
	defer k.changing.Unlock()
	b := new(space.Batch)
	// Linux keeps the emptied page table of a split page, and would fill it again one small page at a time. It does
	// free that of a huge page.
	for _, index := range k.splitAmong(first, end) {
		k.advise(b, index, Size, unix.MADV_DONTNEED) // so that nothing is copied
		k.collapse(b, index)
	}
	k.advise(b, first, (end-first)*Size, unix.MADV_DONTNEED)
	return k.space.Run(b)
}

// splitAmong finds none if it cannot tell, which only costs time later.
func (k *Keeper) splitAmong(first, end int) []int {
	if !collapses() {
		return nil
	}
	pages, err := k.openPagemap()
	if err != nil {
		return nil
	}
	defer pages.Close()
	split, _ := pages.split(first, end)
	return split
}

func (k *Keeper) run() {
	defer k.timer.Stop()
	for {
		select {
		case <-k.timer.C:
		case <-k.space.Done():
			k.schedule.Lock()
			defer k.schedule.Unlock()
			k.countActive(false)
			return
		}
		busy, wait := k.tend()
		k.schedule.Lock()
		if busy {
			k.active = time.Now()
		}
		quiet := time.Since(k.active)
		k.countActive(quiet < maxPoll)
		k.timer.Reset(max(min(pollAfter(quiet), wait), pollAfter(0)))
		k.schedule.Unlock()
	}
}

// tend does one round of work, and says how long the next can wait. Without the work the memory is only slower, so a
// failure just ends the round.
func (k *Keeper) tend() (busy bool, wait time.Duration) {
	k.changing.Lock()
	forks, forking := k.forks, k.forking > 0
	k.changing.Unlock()
	if forking {
		return false, maxPoll
	}
	if forks != k.forksSeen {
		k.forksSeen = forks
		k.startOver()
	}
	if busy, _ = k.followWrites(); busy {
		return true, maxPoll
	}
	return false, k.age()
}

// collapseIf collapses a huge page if its census, which no fork can outdate meanwhile, is as wanted.
func (k *Keeper) collapseIf(pages pagemap, index int, wanted func(census) bool) (collapsed bool, _ error) {
	k.changing.Lock()
	defer k.changing.Unlock()
	if k.forks != k.forksSeen {
		return false, errForked
	}
	found, err := pages.census(index)
	if err != nil || !wanted(found) {
		return false, err
	}
	b := new(space.Batch)
	result := k.collapse(b, index)
	if err := k.space.Run(b); err != nil {
		return false, err
	}
	if err = b.Err(result); errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EBUSY) {
		return false, err // the host, or our cgroup, has no huge page to give
	}
	return err == nil, nil
}
