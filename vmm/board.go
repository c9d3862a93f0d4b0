package vmm

import (
	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
	"github.com/kosa8-vmm/kosa8/internal/machine/virtio"
)

// board is a machine's devices, and the bus on which its vCPUs reach them. Their addresses,
// lines and order are part of the stored format.
type board struct {
	shape   shape
	memory  guestMemory
	fail    func(error)
	console func(byte)

	serial *serial.Port
	virtio []*virtio.Device
	blocks []*virtio.Block
	net    *virtio.Net   // nil without a network card
	vsock  *virtio.Vsock // nil for a standalone program
}

// sockets are what a board needs from its machine.
type sockets struct {
	memory    *cow.Memory
	disks     []Disk
	console   func(byte)
	interrupt func(line int)
	fail      func(error)
}

func virtioAddress(index int) uint64 { return virtioBase + uint64(index)*hv.VirtioSize }
func virtioLine(index int) int       { return firstVirtioLine + index }

func newBoard(s shape, port serial.State, plugs sockets) *board {
	b := &board{shape: s, memory: guestMemory{plugs.memory, ramRegions(s.Memory)}, fail: plugs.fail, console: plugs.console}
	b.serial = serial.New(port, plugs.console, func() { plugs.interrupt(serialLine) })
	if s.Standalone {
		return b
	}
	next := func() virtio.Wiring {
		index := len(b.virtio)
		return virtio.Wiring{
			Memory: b.memory, Mirror: mirrorAddress(index), Failed: plugs.fail,
			Interrupt: func() { plugs.interrupt(virtioLine(index)) },
		}
	}
	for i, d := range s.Disks {
		block := virtio.NewBlock(next(), storage(diskAt(plugs.disks, i)), d.Size, d.Protected)
		b.blocks, b.virtio = append(b.blocks, block), append(b.virtio, block.Device)
	}
	if s.Network {
		b.net = virtio.NewNet(next())
		b.virtio = append(b.virtio, b.net.Device)
	}
	b.vsock = virtio.NewVsock(next())
	b.virtio = append(b.virtio, b.vsock.Device)
	b.virtio = append(b.virtio, virtio.NewEntropy(next()))
	return b
}

func (b *board) describe() hv.Board {
	described := hv.Board{CPUs: b.shape.CPUs, Memory: b.memory.memory, RAM: b.memory.regions, Bus: b, Mirror: mirrorRegion}
	for i := range b.virtio {
		described.Lines = append(described.Lines, virtioLine(i))
		described.Doorbells = append(described.Doorbells, virtioAddress(i)+hv.VirtioDoorbell)
		described.Sinks = append(described.Sinks, virtioAddress(i)+hv.VirtioAck)
	}
	return described
}

func (b *board) virtioAt(address uint64) (device *virtio.Device, offset uint64) {
	if index := (address - virtioBase) / hv.VirtioSize; index < uint64(len(b.virtio)) {
		return b.virtio[index], (address - virtioBase) % hv.VirtioSize
	}
	return nil, 0
}

func (b *board) Read(address uint64, data []byte) {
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
		return fault.New(fault.Corrupt, "the saved machine has state for %d devices, but %d devices", len(states), len(b.virtio))
	}
	for i, device := range b.virtio {
		if err := device.Load(states[i]); err != nil {
			return err
		}
	}
	return nil
}
