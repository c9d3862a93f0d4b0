package virtio

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kosa8-vmm/kosa8/cow"
)

var errEndless = errors.New("a descriptor chain does not end")

// parse reads the chain at the start of ring.
func (q *queue) parse(ring []byte) (c chain, err error) {
	descriptors := ring
	for last := false; !last; c.slots++ {
		if len(ring) == c.slots*descriptorSize {
			return c, errEndless
		}
		d := ring[c.slots*descriptorSize:][:descriptorSize]
		flags := le.Uint16(d[descFlags:])
		c.id, last, descriptors = le.Uint16(d[descID:]), flags&flagNext == 0, ring[:(c.slots+1)*descriptorSize]
		if flags&flagIndirect == 0 {
			continue
		}
		if !q.indirect || c.slots > 0 || !last {
			return c, errors.New("a descriptor is indirect where that was not offered")
		}
		if descriptors, err = q.table(d); err != nil {
			return c, err
		}
	}
	start, readable := len(q.extents), 0
	for d := range slices.Chunk(descriptors, descriptorSize) {
		if le.Uint16(d[descFlags:])&flagWrite == 0 {
			if start+readable < len(q.extents) {
				return c, errors.New("a readable descriptor follows a writable one")
			}
			readable++
		}
		q.extents = append(q.extents, span(le.Uint64(d), int(le.Uint32(d[descLength:]))))
	}
	c.readable, c.writable = q.extents[start:][:readable], q.extents[start+readable:]
	return c, nil
}

// table reads the descriptors that an indirect one points to. They are valid until the next call.
func (q *queue) table(indirect []byte) ([]byte, error) {
	size := int(le.Uint32(indirect[descLength:]))
	if size == 0 || size%descriptorSize != 0 || size > int(q.Size)*descriptorSize {
		return nil, fmt.Errorf("a table of descriptors has %d bytes", size)
	}
	q.lastTable = slices.Grow(q.lastTable[:0], size)[:size]
	return q.lastTable, q.memory.Gather(q.lastTable, []cow.Extent{span(le.Uint64(indirect), size)})
}
