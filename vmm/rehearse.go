package vmm

import (
	"cmp"
	"errors"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// Rehearse makes later forks quicker at what they do first. It gives run a paused fork, notes
// the memory that its guest has used when run returns, and closes it. From then on, each fork of
// the checkpoint, and of those forks, has that memory made ready in one go instead of fault by
// fault, and so does its parent. That unshares up to 4 MiB of each, and changes nothing that
// a guest can see.
//
// It needs KVM and [cow.Spaces]. Elsewhere it does nothing, and run is not called.
func (c *Checkpoint) Rehearse(run func(*Machine) error) error {
	copied, err := c.forkIfOpen()
	if err != nil {
		return err
	}
	copied.hot = hv.HotPages{} // or they would all seem to be in use
	m, err := copied.intoMachine()
	if err != nil {
		return err
	}
	hot, err := m.observe(run)
	if err == nil {
		c.mu.Lock()
		if !c.closed { // Become reads it without the lock
			c.hot = hot
		}
		c.mu.Unlock()
	}
	return errors.Join(err, m.Close())
}

// observe returns the pages that a new copy uses during run.
func (m *Machine) observe(run func(*Machine) error) (hot hv.HotPages, err error) {
	prefaulter, ok := m.vm.(hv.Prefaulter)
	if !ok {
		return hot, nil
	}
	if err = m.whilePaused(prefaulter.Watch); errors.Is(err, errors.ErrUnsupported) {
		return hot, nil
	}
	if err == nil {
		err = run(m)
	}
	if err == nil {
		err = m.whilePaused(func() (err error) {
			hot, err = prefaulter.Touched()
			return err
		})
	}
	return hot, err
}

// storedPages is hv.HotPages as pairs of an offset and a length.
type storedPages struct {
	Written [][2]int64 `json:"written,omitempty"`
	Used    [][2]int64 `json:"used,omitempty"`
}

func storePages(hot hv.HotPages) storedPages {
	pairs := func(extents []cow.Extent) (list [][2]int64) {
		for _, e := range extents {
			list = append(list, [2]int64{e.Offset, e.Length})
		}
		return list
	}
	return storedPages{pairs(hot.Written), pairs(hot.Used)}
}

func (p storedPages) load(memory int64) (hv.HotPages, error) {
	written, writtenErr := loadExtents(p.Written, hv.MaxHotWritten, memory)
	used, usedErr := loadExtents(p.Used, hv.MaxHotUsed, memory)
	return hv.HotPages{Written: written, Used: used}, cmp.Or(writtenErr, usedErr)
}

func loadExtents(pairs [][2]int64, left, memory int64) (extents []cow.Extent, _ error) {
	const smallestPage = 4096
	for _, pair := range pairs {
		e := cow.Extent{Offset: pair[0], Length: pair[1]}
		if e.Length < smallestPage || e.Length > left || e.Offset < 0 || e.Offset > memory-e.Length {
			return nil, damagedState(errors.New("its hot pages are too many, or lie outside its memory"))
		}
		extents, left = append(extents, e), left-e.Length
	}
	return extents, nil
}
