package hvf

import (
	"cmp"
	"math"
	"slices"
	"sort"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// ram shows file memory to the guest. The framework has no dirty log, so every page starts
// write-protected, and the guest's first write to it is an exit.
type ram struct {
	*framework
	view    *filemem.View
	regions []hv.Region

	mu     sync.Mutex
	mapped []hv.Region // the framework unmaps only exactly what it mapped
}

func attachRAM(f *framework, board hv.Board) (*ram, error) {
	memory := filemem.Of(board.Memory.Mapping())
	if memory == nil {
		return nil, fault.New(fault.Invalid, "macOS needs memory in files; use the memory strategy \"worker\"")
	}
	view, err := memory.View()
	if err != nil {
		return nil, err
	}
	if view.PageSize()%pageSize != 0 {
		return nil, fault.New(fault.Invalid, "the memory has pages of %d bytes, and macOS maps %d at a time",
			view.PageSize(), pageSize)
	}
	r := &ram{framework: f, view: view, regions: board.RAM}
	if err := view.Attach(r); err != nil {
		r.detach()
		return nil, err
	}
	return r, nil
}

func (r *ram) hostAddress(offset int64) uintptr { return uintptr(r.view.Address()) + uintptr(offset) }

// maxMapping bounds what is unmapped for the sake of one page, which takes time by the byte.
const maxMapping = 4 << 20

// Map implements filemem.Mapper.
func (r *ram) Map(pieces []filemem.Extent) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	kept := slices.SortedFunc(
		slices.Values(r.mapped),
		func(a, b hv.Region) int { return cmp.Compare(a.Offset, b.Offset) },
	)
	var at int64
	for _, piece := range pieces {
		for at < piece.Offset+piece.Length {
			end := min(piece.Offset+piece.Length, (at/maxMapping+1)*maxMapping)
			if len(kept) > 0 && kept[0].Offset <= at {
				at, kept = max(at, kept[0].Offset+kept[0].Size), kept[1:]
				continue
			} else if len(kept) > 0 {
				end = min(end, kept[0].Offset)
			}
			if err := r.show(at, end); err != nil {
				return err
			}
			at = end
		}
	}
	return nil
}

func (r *ram) show(from, to int64) error {
	for _, region := range r.regions {
		start, end := max(from, region.Offset), min(to, region.Offset+region.Size)
		if start >= end {
			continue
		}
		part := hv.Region{Address: region.Address + uint64(start-region.Offset), Offset: start, Size: end - start}
		err := r.call(vmMap, r.hostAddress(start), uintptr(part.Address), uintptr(part.Size), mayRead|mayExecute)
		if err != nil {
			return err
		}
		r.mapped = append(r.mapped, part)
	}
	return nil
}

// Unmap implements filemem.Mapper.
func (r *ram) Unmap(changing []filemem.Extent) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mapped = slices.DeleteFunc(r.mapped, func(part hv.Region) bool {
		next := sort.Search(
			len(changing),
			func(n int) bool { return changing[n].Offset+changing[n].Length > part.Offset },
		)
		if err != nil || next == len(changing) || changing[next].Offset >= part.Offset+part.Size {
			return false
		}
		err = r.call(vmUnmap, uintptr(part.Address), uintptr(part.Size))
		return err == nil
	})
	return err
}

func (r *ram) detach() {
	r.view.Detach()
	_ = r.Unmap([]filemem.Extent{{Length: math.MaxInt64}}) // the VM is destroyed next, which unmaps the rest
}

// offsetOf says where a guest physical address is in the memory.
func (r *ram) offsetOf(address uint64) (offset int64, isRAM bool) {
	for _, region := range r.regions {
		if within := address - region.Address; within < uint64(region.Size) {
			return region.Offset + int64(within), true
		}
	}
	return 0, false
}

// allowWrites marks the page first, so that no fork can miss a write to it.
func (r *ram) allowWrites(address uint64, offset int64) error {
	size := r.view.PageSize()
	r.view.MarkDirty(offset &^ (size - 1))
	return r.call(vmProtect, uintptr(address&^uint64(size-1)), uintptr(size), mayRead|mayWrite|mayExecute)
}

// publishCode makes what was loaded visible to instruction fetches, as Linux's boot protocol demands.
// From then on the guest keeps its caches right itself, also after a device's write.
func (r *ram) publishCode(entry hv.Entry) {
	if offset, isRAM := r.offsetOf(entry.PC); isRAM {
		r.value(invalidateInstructions, r.hostAddress(offset), uintptr(entry.CodeSize))
	}
}
