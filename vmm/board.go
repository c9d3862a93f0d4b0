package vmm

import (
	"fmt"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hugepage"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
	"github.com/kosa8-vmm/kosa8/internal/machine/virtio"
)

// board is a machine's devices, and the bus on which its vCPUs reach them. Their addresses,
// lines and order are part of the stored format.
type board struct {
	wiring
	shape  shape
	memory guestMemory

	serial  *serial.Port
	virtio  []*virtio.Device
	blocks  []*virtio.Block
	net     *virtio.Net     // nil without a network card
	vsock   *virtio.Vsock   // nil for a standalone program
	balloon *virtio.Balloon // nil without free page reporting
}

// wiring connects a board to its machine.
type wiring struct {
	pages     *hugepage.Keeper
	console   func(byte)
	interrupt func(line int)
	fail      func(error)
}

func virtioAddress(index int) uint64 { return virtioBase + uint64(index)*hv.VirtioSize }
func virtioLine(index int) int       { return firstVirtioLine + index }

func newBoard(s shape, port serial.State, memory *cow.Memory, disks []Disk, w wiring) *board {
	b := &board{wiring: w, shape: s, memory: guestMemory{memory, ramRegions(s.Memory)}}
	b.serial = serial.New(port, b.console, func() { b.interrupt(serialLine) })
	if s.Standalone {
		return b
	}
	next := func() virtio.Wiring {
		index := len(b.virtio)
		return virtio.Wiring{
			Memory: b.memory, Mirror: mirrorAddress(index), Failed: b.fail,
			Interrupt: func() { b.interrupt(virtioLine(index)) },
		}
	}
	for i, d := range s.Disks {
		block := virtio.NewBlock(next(), storage(diskAt(disks, i)), d.Size, d.Protected)
		b.blocks, b.virtio = append(b.blocks, block), append(b.virtio, block.Device)
	}
	if s.Network {
		b.net = virtio.NewNet(next())
		b.virtio = append(b.virtio, b.net.Device)
	}
	b.vsock = virtio.NewVsock(next())
	b.virtio = append(b.virtio, b.vsock.Device)
	b.virtio = append(b.virtio, virtio.NewEntropy(next()))
	if s.Balloon {
		b.balloon = virtio.NewBalloon(next(), func(free []cow.Extent) error { return b.memory.discard(b.pages, free) })
		b.virtio = append(b.virtio, b.balloon.Device)
	}
	return b
}

func (b *board) describe() hv.Board {
	board := hv.Board{CPUs: b.shape.CPUs, Memory: b.memory.memory, RAM: b.memory.regions, Bus: b, Mirror: mirrorRegion}
	board.Baseline = b.shape.Baseline
	for i, device := range b.virtio {
		if b.balloon != nil && device == b.balloon.Device {
			continue // too seldom used to be worth its descriptors
		}
		board.Lines = append(board.Lines, virtioLine(i))
		board.Doorbells = append(board.Doorbells, virtioAddress(i)+hv.VirtioDoorbell)
		board.Sinks = append(board.Sinks, virtioAddress(i)+hv.VirtioAck)
	}
	return board
}

func (b *board) virtioAt(address uint64) (device *virtio.Device, offset uint64) {
	if index := (address - virtioBase) / hv.VirtioSize; index < uint64(len(b.virtio)) {
		return b.virtio[index], (address - virtioBase) % hv.VirtioSize
	}
	return nil, 0
}

func (b *board) Read(address uint64, data []byte) {
	defer fault.Recover(b.fail)
	if device, offset := b.virtioAt(address); device != nil {
		device.Read(offset, data)
		return
	}
	for i := range data {
		data[i] = 0xff // as an empty bus reads
	}
	if register := address - serialBase; register < 8 && len(data) > 0 {
		data[0] = b.serial.Read(register)
	}
}

func (b *board) Write(address uint64, data []byte) (park bool) {
	defer fault.Recover(b.fail)
	device, offset := b.virtioAt(address)
	switch register := address - serialBase; {
	case len(data) == 0:
	case device != nil:
		device.Write(offset, data)
	case register < 8:
		b.serial.Write(register, data[0])
	default:
		return b.platformWrite(address, data[0])
	}
	return false
}

func (b *board) Stopped(err error) { b.fail(err) }

func (b *board) quiesce() {
	for _, device := range b.virtio {
		device.Quiesce()
	}
}

func (b *board) resume() {
	for _, device := range b.virtio {
		device.Resume()
	}
}

func (b *board) load(states []virtio.State) error {
	if len(states) != len(b.virtio) {
		return fault.New(fault.Corrupt, "the saved machine has state for %d devices, but %d devices",
			len(states), len(b.virtio))
	}
	for i, device := range b.virtio {
		if err := device.Load(states[i]); err != nil {
			return err
		}
	}
	return nil
}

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
			within, size := uint64(e.Offset)-r.Address, uint64(r.Size)
			if within <= size && uint64(e.Length) <= size-within {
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
