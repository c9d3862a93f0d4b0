package hv

import "github.com/kosa8-vmm/kosa8/cow"

// GuestMemory is RAM by guest physical address. It refuses any range that is not RAM.
type GuestMemory interface {
	Gather(data []byte, from []cow.Extent) error
	Scatter(data []byte, to []cow.Extent) error
}

// Wiring connects one device to its machine.
type Wiring struct {
	Memory    GuestMemory
	Interrupt func()
	// Mirror is the guest address at which the device keeps a copy of its registers, or 0.
	Mirror uint64
	// Failed reports that the device cannot go on. It must not wait for the device.
	Failed func(error)
}

// The layout of a virtio-mmio device, as far as a Board needs it.
const (
	VirtioSize     = 0x200
	VirtioDoorbell = 0x50
	VirtioAck      = 0x64
)

// Storage is what a block device keeps its data in. Each call does all of its work or fails.
type Storage interface {
	Read(data []byte, offset int64) error
	Write(data []byte, offset int64) error
	Zero(offset, length int64) error
	Flush() error
}
