package virtio

import (
	"errors"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// ram is guest memory in a slice.
type ram []byte

func (r ram) each(data []byte, extents []cow.Extent, move func(guest, host []byte) int) error {
	for _, e := range extents {
		if e.Offset < 0 || e.Offset > int64(len(r)) || e.Length > int64(len(r))-e.Offset {
			return errors.New("not in RAM")
		}
	}
	for _, e := range extents {
		data = data[move(r[e.Offset:][:e.Length], data):]
	}
	if len(data) > 0 {
		return errors.New("the extents are too short")
	}
	return nil
}

func (r ram) Gather(data []byte, from []cow.Extent) error {
	return r.each(data, from, func(guest, host []byte) int { return copy(host, guest) })
}

func (r ram) Scatter(data []byte, to []cow.Extent) error {
	return r.each(data, to, func(guest, host []byte) int { return copy(guest, host) })
}

const (
	ramSize     = 2 << 20
	ringsStart  = 0x1000
	ringStride  = 0x3000
	bufferStart = 0x10000
)

// driver plays the guest, on the test's goroutine: the device stays quiesced, and serve runs it.
type driver struct {
	t          testing.TB
	ram        ram
	device     *Device
	rings      []*ring
	free       int
	interrupts int
}

type ring struct {
	base, size   int
	added, taken int // slots, ever
	pending      []posted
}

type posted struct {
	slots    int
	writable []cow.Extent
}

func newDriver(t testing.TB) (*driver, Wiring) {
	d := &driver{t: t, ram: make(ram, ramSize), free: bufferStart}
	return d, Wiring{Memory: d.ram, Interrupt: func() { d.interrupts++ }, Failed: func(err error) { t.Error(err) }}
}

func (d *driver) set(register uint64, value uint32) {
	d.device.Write(register, le.AppendUint32(nil, value))
}

func (d *driver) start(device *Device, size int) {
	d.device = device
	d.set(regDriverFeaturesSel, 1)
	d.set(regDriverFeatures, requiredFeatures>>32)
	for i, limit := range device.queueSizes {
		r := &ring{base: ringsStart + i*ringStride, size: min(size, int(limit))}
		d.rings = append(d.rings, r)
		d.set(regQueueSel, uint32(i))
		d.set(regQueueNum, uint32(r.size))
		d.set(regQueueDesc, uint32(r.base))
		d.set(regQueueDriver, uint32(r.base-8))
		d.set(regQueueDevice, uint32(r.base-4))
		d.set(regQueueReady, 1)
	}
	d.set(regStatus, statusFeaturesOK|statusDriverOK)
}

func (d *driver) allocate(size int) cow.Extent {
	if d.free+size > ramSize {
		d.free = bufferStart
	}
	d.free += size
	return span(uint64(d.free-size), size)
}

// add posts one chain: data to read, then buffers of these sizes to write.
func (d *driver) add(queue int, readable [][]byte, writable ...int) {
	r, p := d.rings[queue], posted{slots: len(readable) + len(writable)}
	for n := range p.slots {
		var e cow.Extent
		flags := uint16(flagAvailable)
		if r.added/r.size%2 == 1 {
			flags = flagUsed
		}
		if n < len(readable) {
			e = d.allocate(len(readable[n]))
			copy(d.ram[e.Offset:], readable[n])
		} else {
			e, flags = d.allocate(writable[n-len(readable)]), flags|flagWrite
			p.writable = append(p.writable, e)
		}
		if n < p.slots-1 {
			flags |= flagNext
		}
		slot := d.ram[r.base+r.added%r.size*descriptorSize:]
		le.PutUint64(slot, uint64(e.Offset))
		le.PutUint32(slot[descLength:], uint32(e.Length))
		le.PutUint16(slot[descID:], uint16(r.added-n))
		le.PutUint16(slot[descFlags:], flags)
		r.added++
	}
	r.pending = append(r.pending, p)
}

func (d *driver) serve() error {
	for range 10_000 {
		if more, err := d.device.serveOnce(); err != nil || !more {
			return err
		}
	}
	d.t.Fatal("the device never runs out of work")
	return nil
}

// take serves the device, and returns what it wrote to each chain that it finished.
func (d *driver) take(queue int) (replies [][]byte) {
	d.t.Helper()
	if err := d.serve(); err != nil {
		d.t.Fatal(err)
	}
	for r := d.rings[queue]; len(r.pending) > 0; r.pending = r.pending[1:] {
		slot, want := d.ram[r.base+r.taken%r.size*descriptorSize:], uint16(flagAvailable|flagUsed)
		if r.taken/r.size%2 == 1 {
			want = 0
		}
		if le.Uint16(slot[descFlags:])&(flagAvailable|flagUsed) != want {
			break
		}
		if id := le.Uint16(slot[descID:]); id != uint16(r.taken) {
			d.t.Fatalf("chain %d came back as %d", r.taken, id)
		}
		reply := make([]byte, le.Uint32(slot[descLength:]))
		if err := d.ram.Gather(reply, r.pending[0].writable); err != nil {
			d.t.Fatal(err)
		}
		replies, r.taken = append(replies, reply), r.taken+r.pending[0].slots
	}
	return replies
}
