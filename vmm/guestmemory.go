package vmm

import (
	"fmt"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// guestMemory is RAM by guest physical address.
type guestMemory struct {
	memory  *cow.Memory
	regions []hv.Region
}

func (g guestMemory) translate(extents []cow.Extent) ([]cow.Extent, error) {
	offsets := make([]cow.Extent, len(extents))
next:
	for i, e := range extents {
		for _, r := range g.regions {
			if within := uint64(e.Offset) - r.Address; within <= uint64(r.Size) && uint64(e.Length) <= uint64(r.Size)-within {
				offsets[i] = cow.Extent{Offset: r.Offset + int64(within), Length: e.Length}
				continue next
			}
		}
		return nil, fmt.Errorf("%d bytes at guest address %#x are not in RAM", e.Length, uint64(e.Offset))
	}
	return offsets, nil
}

func (g guestMemory) Gather(data []byte, from []cow.Extent) error {
	offsets, err := g.translate(from)
	if err != nil {
		return err
	}
	return g.memory.Gather(data, offsets)
}

func (g guestMemory) Scatter(data []byte, to []cow.Extent) error {
	offsets, err := g.translate(to)
	if err != nil {
		return err
	}
	return g.memory.Scatter(data, offsets)
}

func (g guestMemory) write(address uint64, data []byte) error {
	return g.Scatter(data, []cow.Extent{{Offset: int64(address), Length: int64(len(data))}})
}
