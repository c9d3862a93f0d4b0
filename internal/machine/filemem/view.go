package filemem

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// mappings counts the pieces of all views. The Go runtime dies if the host refuses it a mapping,
// so views keep well below the host's limit.
var mappings atomic.Int64

func spareMappings() int { return int(mappingLimit()*3/4 - mappings.Load()) }

// shareOfMappings is a limit on runs that leaves room for so many more views.
func shareOfMappings(views int) int { return min(max(spareMappings()/views, minRuns), maxRuns) }

// View is memory that is mapped in this process. It implements Holder.
type View struct {
	geometry
	reserved []byte // data, and the slack that aligns it
	data     []byte
	marks    []atomic.Uint64 // the pages that we or the mapper know to be written

	mu     sync.Mutex // guards the rest; held while the mapper is called
	pieces []Extent
	mapper Mapper
	host   interface{ Close() } // makes a VM's system calls; may be nil
}

func newView(g geometry, pieces []Piece) (*View, error) {
	if len(pieces) > spareMappings() {
		return nil, fault.New(fault.Exhausted, "this process is near its limit of %d memory mappings; "+
			"close some machines, raise vm.max_map_count, or set KOSA8_MEMORY=worker", mappingLimit())
	}
	v := &View{geometry: g, marks: make([]atomic.Uint64, len(g.empty()))}
	if err := v.reserve(); err != nil {
		return nil, fmt.Errorf("map %d MiB of memory: %w", g.size>>20, err)
	}
	if err := v.Remap(pieces); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

// Bytes is the whole memory. It is valid until the memory is closed.
func (v *View) Bytes() []byte { return v.data }

// PageSize is the unit of MarkDirty, to which every piece is aligned.
func (v *View) PageSize() int64 { return v.pageSize }

// Attach maps the view through a mapper, which from then on must report every write of its guest.
func (v *View) Attach(mapper Mapper) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.mapper != nil {
		return errInUse
	}
	if err := mapper.Map(v.pieces); err != nil {
		return err
	}
	v.mapper = mapper
	return nil
}

// Detach forgets the mapper without calling it.
func (v *View) Detach() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.mapper = nil
}

// MarkDirty reports that the page at an offset is about to be written. It takes no lock.
func (v *View) MarkDirty(offset int64) { v.mark(Extent{Offset: offset, Length: 1}) }

func (v *View) mark(e Extent) {
	for i, mask := range v.touched(e).words {
		if v.marks[i].Load()&mask != mask {
			v.marks[i].Or(mask)
		}
	}
}

// Gather implements Holder.
func (v *View) Gather(data []byte, from []Extent) error {
	return guarded(func() {
		for _, e := range from {
			data = data[copy(data, v.data[e.Offset:][:e.Length]):]
			fence()
		}
	})
}

// Scatter implements Holder.
func (v *View) Scatter(data []byte, to []Extent) error {
	return guarded(func() {
		for _, e := range to {
			if e.Length = min(e.Length, int64(len(data))); e.Length > 0 {
				v.mark(e)
				data = data[copy(v.data[e.Offset:][:e.Length], data):]
				fence()
			}
		}
	})
}

// usesMarks reports whether the host cannot tell, or is not to be asked, which pages are dirty.
func (v *View) usesMarks() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.mapper != nil || !hostTracksPages
}

// Dirty implements Holder.
func (v *View) Dirty() (Pages, error) {
	if !v.usesMarks() {
		return v.privatePages()
	}
	return v.markedOrPrivate()
}

// markedOrPrivate asks the host too, as nothing promises that a hypervisor protects a page that was never touched.
func (v *View) markedOrPrivate() (Pages, error) {
	dirty, err := v.privatePages()
	for i := range dirty {
		dirty[i] |= v.marks[i].Load()
	}
	return dirty, err
}

// Zeros implements Holder.
func (v *View) Zeros(pages Pages) (Pages, error) {
	zeros, blank := v.empty(), make([]byte, v.pageSize)
	return zeros, guarded(func() {
		for s := range pages.spans(v.all()) {
			for page := s.first; page < s.end; page++ {
				if bytes.Equal(v.data[int64(page)*v.pageSize:][:v.pageSize], blank) {
					zeros.add(span{page, page + 1})
				}
			}
		}
	})
}

// Store implements Holder.
func (v *View) Store(file *os.File, pages Pages) error {
	for s := range pages.spans(v.all()) {
		e := v.extent(s)
		if _, err := file.WriteAt(v.data[e.Offset:][:e.Length], e.Offset); err != nil {
			return err
		}
	}
	return nil
}

// Remap implements Holder.
func (v *View) Remap(pieces []Piece) (err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	changing := slices.DeleteFunc(slices.Clone(pieces), func(p Piece) bool { return p.Keep })
	if v.mapper != nil {
		if changing, err = v.hide(changing); err != nil {
			return err
		}
	}
	mappings.Add(int64(len(pieces) - len(v.pieces)))
	v.pieces = extentsOf(pieces)
	for _, p := range changing {
		if err := v.place(p); err != nil {
			return fmt.Errorf("map the machine's memory: %w", err)
		}
	}
	advise(v.data)
	for i := range v.marks {
		if v.marks[i].Load() != 0 {
			v.marks[i].Store(0)
		}
	}
	if v.mapper == nil {
		return nil
	}
	return v.mapper.Map(v.pieces)
}

// hide has the mapper unmap as little as it can, which is slow, and returns that. A piece of zeros was one before, so
// only its dirty pages change.
func (v *View) hide(stale []Piece) (changing []Piece, _ error) {
	dirty, err := v.markedOrPrivate()
	if err != nil {
		return nil, err
	}
	for _, p := range stale {
		if p.File != nil {
			changing = append(changing, p)
			continue
		}
		for s := range dirty.spans(v.touched(p.Extent)) {
			changing = append(changing, Piece{Extent: v.extent(s)})
		}
	}
	return changing, v.mapper.Unmap(extentsOf(changing))
}

func extentsOf(pieces []Piece) []Extent {
	extents := make([]Extent, len(pieces))
	for n, p := range pieces {
		extents[n] = p.Extent
	}
	return extents
}

// SetExpendable implements Holder. A view lives and dies with its process, so it does nothing.
func (v *View) SetExpendable(bool) error { return nil }

// Close implements Holder. Only the view's Memory may call it.
func (v *View) Close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.host != nil {
		v.host.Close()
	}
	v.unmap()
	mappings.Add(-int64(len(v.pieces)))
}
