package filemem

import (
	"context"
	"os"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

var (
	errClosed = fault.New(fault.WrongState, "the machine's memory is closed")
	errInUse  = fault.New(fault.WrongState, "the memory already belongs to a VM")
)

// Memory is one copy. It is mapped only once it is written or given to a VM, so until then it
// costs no mapping and no process. The caller has checked all ranges.
type Memory struct {
	geometry
	dir    *folder
	device *os.File

	mu         sync.RWMutex // guards the next four; held for reading around each access
	base       *image       // retained; nil once closed
	holder     Holder       // may be nil
	pinned     bool         // a VM uses holder
	expendable bool

	life context.Context // ends, with the reason, when the memory is closed or lost
	// Fail records that the memory is lost. It waits for nothing, and the first cause stays.
	Fail context.CancelCauseFunc
}

// New makes memory that is all zero, with its files in dir. device is what its Host offers.
func New(size int64, dir string, device *os.File) (*Memory, error) {
	files, err := openFolder(dir)
	if err != nil {
		return nil, err
	}
	g := geometry{size, PageSize}
	return withImage(newImage(g, []run{{span: g.all()}}, g.empty()), files, device, false), nil
}

func withImage(base *image, dir *folder, device *os.File, expendable bool) *Memory {
	m := &Memory{geometry: base.geometry, dir: dir, device: device, base: base, expendable: expendable}
	m.life, m.Fail = context.WithCancelCause(context.Background())
	return m
}

// Of returns the memory that a mapping stands for, or nil if it is of another strategy.
func Of(mapping space.Mapping) *Memory {
	if owner, ok := space.OwnerOf(mapping).(interface{ self() *Memory }); ok {
		return owner.self()
	}
	return nil
}

// self finds the memory inside a type that embeds it.
func (m *Memory) self() *Memory { return m }

// PageSize is the size of the pages in a Holder's sets.
func (m *Memory) PageSize() int64 { return m.pageSize }

func (m *Memory) shared(use func() error) error    { return m.withLock(m.mu.RLocker(), use) }
func (m *Memory) exclusive(use func() error) error { return m.withLock(&m.mu, use) }

func (m *Memory) withLock(lock sync.Locker, use func() error) error {
	lock.Lock()
	defer lock.Unlock()
	if err := m.Err(); err != nil {
		return err
	}
	return use()
}

// Gather fills data from the extents, in order. It unshares nothing.
func (m *Memory) Gather(data []byte, from []Extent) error {
	return m.shared(func() error {
		if m.holder != nil {
			return m.holder.Gather(data, from)
		}
		for _, e := range from {
			n := min(int64(len(data)), e.Length)
			if err := m.base.read(data[:n], e.Offset); err != nil {
				return err
			}
			data = data[n:]
		}
		return nil
	})
}

// Scatter writes data to the extents, in order.
func (m *Memory) Scatter(data []byte, to []Extent) error {
	unmapped := false
	err := m.shared(func() error {
		if unmapped = m.holder == nil; unmapped {
			return nil
		}
		return m.holder.Scatter(data, to)
	})
	if !unmapped {
		return err
	}
	return m.exclusive(func() error {
		if err := m.mapHere(); err != nil {
			return err
		}
		return m.holder.Scatter(data, to)
	})
}

// dirty needs mu.
func (m *Memory) dirty() (Pages, error) {
	if m.holder == nil {
		return m.empty(), nil
	}
	return m.holder.Dirty()
}

// Extents lists the ranges that may hold data.
func (m *Memory) Extents() (found []Extent, err error) {
	err = m.shared(func() error {
		dirty, err := m.dirty()
		if err != nil {
			return err
		}
		for s := range dirty.or(m.base.data).spans(m.all()) {
			found = append(found, m.extent(s))
		}
		return nil
	})
	return found, err
}

// Usage counts the bytes that only this memory uses, those that others may use too, and its
// share of both. A layer counts as shared as long as another memory has any page of it.
func (m *Memory) Usage() (private, shared, proportional int64, err error) {
	err = m.shared(func() error {
		dirty, err := m.dirty()
		if err != nil {
			return err
		}
		private = int64(dirty.count(m.all())) * m.pageSize
		proportional = private
		clean := m.base.data.without(dirty)
		for _, r := range m.base.runs {
			if r.layer == nil {
				continue
			}
			size, holders := int64(clean.count(r.span))*m.pageSize, int64(r.layer.holders.Load())
			if proportional += size / holders; holders == 1 {
				private += size
			} else {
				shared += size
			}
		}
		return nil
	})
	return private, shared, proportional, err
}

// Fork returns an independent copy. No guest may be running on the memory. If the changed pages
// cannot be stored, the memory stays as it was.
func (m *Memory) Fork() (child *Memory, err error) {
	err = m.exclusive(func() error {
		if err := m.freeze(); err != nil {
			return err
		}
		m.base.retain()
		child = withImage(m.base, m.dir, m.device, m.expendable)
		return nil
	})
	return child, err
}

// freeze makes base hold all that was written. Needs mu exclusively.
func (m *Memory) freeze() error {
	if m.holder == nil {
		return nil
	}
	dirty, err := m.holder.Dirty()
	if err != nil {
		return err
	}
	if dirty.count(m.all()) > 0 {
		if err := m.rebase(dirty); err != nil {
			return err
		}
	}
	if !m.pinned {
		m.holder.Close()
		m.holder = nil
	}
	return nil
}

// rebase stores the dirty pages, and has a VM's holder swap its own copies for the stored ones.
func (m *Memory) rebase(dirty Pages) error {
	zeros, err := m.holder.Zeros(dirty)
	if err != nil {
		return err
	}
	old := m.base
	data := old.data.or(dirty).without(zeros)
	c := change{written: slices.Clone(dirty), data: data, maxRuns: maxRuns, store: m.holder.Store}
	if _, here := m.holder.(*View); here && m.pinned {
		c.maxRuns = shareOfMappings(12)
	}
	// Reading untouched memory, or writing to part of a huge page, dirties pages that did not change.
	for _, r := range old.runs {
		if r.layer == nil {
			for s := range zeros.spans(r.span) {
				c.written.remove(s)
			}
		}
	}
	next, err := old.extend(c, m.dir)
	if err != nil {
		return err
	}
	m.base = next
	defer old.release()
	if !m.pinned {
		return nil
	}
	err = m.holder.Remap(next.pieces(func(r run) bool {
		return dirty.count(r.span) > 0 || r.layer != nil && !slices.Contains(old.layers, r.layer)
	}))
	if err != nil {
		m.Fail(err) // part of the mapping may be missing
	}
	return err
}

// mapHere gives the memory a View, unless it has a holder. Needs mu exclusively.
func (m *Memory) mapHere() error {
	if m.holder != nil {
		return nil
	}
	if limit := shareOfMappings(4); len(m.base.runs) > limit {
		compact, err := m.base.compacted(limit, m.dir)
		if err != nil {
			return err
		}
		m.base.release()
		m.base = compact
	}
	view, err := newView(m.geometry, m.base.pieces(everyRun))
	if err == nil {
		m.holder = view
	}
	return err
}

// View maps the memory in this process, at an address that it then keeps.
func (m *Memory) View() (view *View, err error) {
	err = m.exclusive(func() error {
		if err := m.mapHere(); err != nil {
			return err
		}
		if view, _ = m.holder.(*View); view == nil {
			return errInUse
		}
		m.pinned = true
		return nil
	})
	return view, err
}

// MoveTo hands the memory to a holder that has nothing mapped yet. If that succeeds, closing the
// memory closes the holder.
func (m *Memory) MoveTo(holder Holder) error {
	return m.exclusive(func() error {
		if m.pinned {
			return errInUse
		}
		err := m.freeze()
		if err == nil {
			err = holder.Remap(m.base.pieces(everyRun))
		}
		if err == nil && m.expendable {
			err = holder.SetExpendable(true)
		}
		if err == nil {
			m.holder, m.pinned = holder, true
		}
		return err
	})
}

// SetExpendable is passed on to the holder, and to those of later forks.
func (m *Memory) SetExpendable(expendable bool) error {
	return m.exclusive(func() error {
		if m.expendable = expendable; m.holder == nil {
			return nil
		}
		return m.holder.SetExpendable(expendable)
	})
}

// Done is closed when the memory is closed or lost.
func (m *Memory) Done() <-chan struct{} { return m.life.Done() }

// Err says why Done is closed, and is nil until then.
func (m *Memory) Err() error { return context.Cause(m.life) }

// Close frees what no other copy shares.
func (m *Memory) Close() {
	m.Fail(errClosed)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.holder != nil {
		m.holder.Close()
	}
	if m.base != nil {
		m.base.release()
	}
	m.holder, m.base = nil, nil
}
