package virtio

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/cow"
)

// A descriptor of a packed ring (virtio 1.2, section 2.8).
const (
	descriptorSize = 16
	descLength     = 8
	descID         = 12
	descFlags      = 14

	flagNext      = 1
	flagWrite     = 2
	flagIndirect  = 4
	flagAvailable = 1 << 7
	flagUsed      = 1 << 15

	eventFlags    = 2 // offset in an event suppression structure
	eventsOff     = 1
	maxBatchBytes = 1 << 20 // after this much, a device lets a pause in
)

type queueState struct {
	Ready        bool   `json:"ready"`
	Size         uint16 `json:"size"`
	Ring         uint64 `json:"ring"`
	DriverEvents uint64 `json:"driver_events"`
	DeviceEvents uint64 `json:"device_events"`
	Next         uint16 `json:"next"`    // the slot to read, which is also the slot to write
	OddLap       bool   `json:"odd_lap"` // the inverse of the wrap counter
	Muted        bool   `json:"muted"`   // the driver was told not to kick
}

func (q *queueState) fits(maxSize uint16) bool { return q.Next < q.Size && q.Size <= maxSize }

// queue is a packed virtqueue. Guest RAM is in another process, where we cannot store two bytes
// atomically as a split ring's index needs. A packed ring hands a buffer over with one byte.
type queue struct {
	queueState
	memory   GuestMemory
	indirect bool // a chain may be one descriptor that points to a table of them
	returned bool // since wantsInterrupt was last called

	// Reused between batches.
	window    []byte
	lastTable []byte
	chains    []chain
	extents   []cow.Extent
}

// chain is one request or receive buffer.
type chain struct {
	id                 uint16
	slots              int
	readable, writable []cow.Extent
	written            int
}

func span(address uint64, length int) cow.Extent {
	return cow.Extent{Offset: int64(address), Length: int64(length)}
}

func total(extents []cow.Extent) (sum int) {
	for _, e := range extents {
		sum += int(e.Length)
	}
	return sum
}

// slots returns where the count slots from Next lie.
func (q *queue) slots(count int) []cow.Extent {
	first := min(count, int(q.Size-q.Next))
	extents := []cow.Extent{span(q.Ring+uint64(q.Next)*descriptorSize, first*descriptorSize)}
	if count > first {
		extents = append(extents, span(q.Ring, (count-first)*descriptorSize))
	}
	return extents
}

// wrapCounter is the ring's wrap counter at the nth slot from Next.
func (q *queue) wrapCounter(n int) bool { return q.OddLap == (int(q.Next)+n >= int(q.Size)) }

// peek returns the chains that start within count slots, without taking them. They are valid
// until the next peek. more means that others may follow.
func (q *queue) peek(count int) (chains []chain, more bool, err error) {
	if !q.Ready {
		return nil, false, nil
	}
	count = min(count, int(q.Size))
	// The driver writes a chain's first flags last, but one read sees memory in no set order.
	// So the ring is read twice: first for what is available, then for what it says.
	q.window = slices.Grow(q.window[:0], 2*count*descriptorSize)[:2*count*descriptorSize]
	if err := q.memory.Gather(q.window, slices.Repeat(q.slots(count), 2)); err != nil {
		return nil, false, err
	}
	before, after := q.window[:count*descriptorSize], q.window[count*descriptorSize:]
	q.chains, q.extents = q.chains[:0], q.extents[:0]
	for n := 0; n < count; {
		flags, wrap := le.Uint16(before[n*descriptorSize+descFlags:]), q.wrapCounter(n)
		if (flags&flagAvailable != 0) != wrap || (flags&flagUsed != 0) == wrap {
			return q.chains, false, nil
		}
		c, err := q.parse(after[n*descriptorSize:])
		switch endless := errors.Is(err, errEndless); {
		case endless && n > 0:
			return q.chains, true, nil
		case endless && count < int(q.Size):
			return q.peek(int(q.Size))
		case err != nil:
			return nil, false, err
		}
		q.chains = append(q.chains, c)
		n += c.slots
	}
	return q.chains, true, nil
}

// finish returns the first chains of the last peek to the driver. It sees all of them at once,
// since it looks at none until the first is marked used, and that byte is stored last.
func (q *queue) finish(chains []chain) error {
	count := 0
	for _, c := range chains {
		count += c.slots
	}
	if count == 0 {
		return nil
	}
	size := count * descriptorSize
	ring := q.window[:size+1]
	clear(ring)
	n := 0
	for _, c := range chains {
		le.PutUint32(ring[n*descriptorSize+descLength:], uint32(c.written))
		le.PutUint16(ring[n*descriptorSize+descID:], c.id)
		for end := n + c.slots; n < end; n++ {
			var flags uint16
			if q.wrapCounter(n) {
				flags = flagAvailable | flagUsed
			}
			if c.written > 0 {
				flags |= flagWrite
			}
			le.PutUint16(ring[n*descriptorSize+descFlags:], flags)
		}
	}
	const usedByte = descFlags + 1
	ring[size] = ring[usedByte]
	ring[usedByte] ^= flagUsed >> 8
	extents := q.slots(count)
	if err := q.memory.Scatter(ring, append(extents, span(uint64(extents[0].Offset)+usedByte, 1))); err != nil {
		return err
	}
	q.OddLap = !q.wrapCounter(count)
	q.Next = uint16((int(q.Next) + count) % int(q.Size))
	q.returned = true
	return nil
}

func (q *queue) wantsInterrupt() (bool, error) {
	if !q.returned {
		return false, nil
	}
	q.returned = false
	flags := make([]byte, 1)
	err := q.memory.Gather(flags, []cow.Extent{span(q.DriverEvents+eventFlags, 1)})
	return flags[0] != eventsOff, err
}

// setStarved keeps a receive queue's kicks off unless the device is short of buffers. Buffers
// may have come while they were off, so it asks for another look when it turns them on.
func (q *queue) setStarved(starved bool) (again bool, err error) {
	if !q.Ready || q.Muted != starved {
		return false, nil
	}
	q.Muted = !starved
	flags := []byte{eventsOff}
	if starved {
		flags[0] = 0
	}
	return starved, q.memory.Scatter(flags, []cow.Extent{span(q.DeviceEvents+eventFlags, 1)})
}

// transmit passes a batch of the queue's packets to handle, each valid only during the call.
func (q *queue) transmit(maxPacket int, handle func(packet []byte)) (more bool, err error) {
	chains, more, err := q.peek(128)
	if len(chains) == 0 {
		return false, err
	}
	var from []cow.Extent
	size := 0
	for i, c := range chains {
		if size >= maxBatchBytes {
			chains, more = chains[:i], true
			break
		}
		n := total(c.readable)
		if n > maxPacket {
			return false, fmt.Errorf("a packet of %d bytes is over the limit of %d", n, maxPacket)
		}
		from, size = append(from, c.readable...), size+n
	}
	buffer := borrow(size)
	defer buffer.release()
	if err := q.memory.Gather(buffer.data, from); err != nil {
		return false, err
	}
	rest := buffer.data
	for _, c := range chains {
		n := total(c.readable)
		handle(rest[:n:n])
		rest = rest[n:]
	}
	return more, q.finish(chains)
}

// fill writes data across the chains, each up to its written count, and finishes them.
func (q *queue) fill(chains []chain, data []byte) error {
	var to []cow.Extent
	for _, c := range chains {
		left := c.written
		for _, e := range c.writable {
			if n := min(left, int(e.Length)); n > 0 {
				to, left = append(to, span(uint64(e.Offset), n)), left-n
			}
		}
	}
	if err := q.memory.Scatter(data, to); err != nil {
		return err
	}
	return q.finish(chains)
}

// scratch is a buffer shared by all machines, so that an idle one holds none. It may hold
// another machine's bytes, so whatever goes to a guest must be written in full first.
type scratch struct{ data []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func borrow(size int) *scratch {
	s, _ := scratches.Get().(*scratch)
	s.data = slices.Grow(s.data[:0], size)[:size]
	return s
}

func (s *scratch) release() { scratches.Put(s) }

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
