// Package virtio emulates the virtio-mmio devices of a machine. Nothing that a guest supplies is trusted.
//
// A [Device] is the transport, and each kind of device is a model behind it. A device has a goroutine only while it has
// work. Requests are finished in the order in which they came and never held across a batch, so a quiescent queue's
// whole state is one position.
//
// Lock order: Device.mu, then Vsock.connsMu or Net.inboxMu, then Device.schedule.
package virtio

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

// Storage is what a block device keeps its data in. Each call does all of its work or fails.
type Storage interface {
	Read(data []byte, offset int64) error
	Write(data []byte, offset int64) error
	Zero(offset, length int64) error
	Flush() error
}
