// Package space runs helper processes that hold memory and make system calls on request.
//
// A space has no runtime, only the stub in this package's assembly, so the host kernel can clone
// it safely and at the cost of its page tables alone.
//
// Lock order: thread.mu, then Space.mu.
package space

// Host is an address space in which system calls can be made.
type Host interface {
	// Run makes the batch's calls on the control thread, and stops at the first that fails.
	Run(*Batch) error
	// Send starts a batch on the control thread without waiting. A failure ends the host.
	Send(*Batch) error
	// AddThread appends the calls that start a thread. It is usable once the batch has run.
	AddThread(*Batch) Thread
	// Device is the descriptor, inside the host, of the file that it was started with.
	Device() Int
	// Take duplicates one of the host's descriptors into the calling process.
	Take(fd Int) (int, error)
}

// Thread makes calls that may block for long. One goroutine at a time may Start and Wait.
type Thread interface {
	Start(*Batch) error
	Wait(*Batch) error
	// Kick sends KickSignal. It is blocked on the thread, so it stays pending until drained.
	Kick()
}

// Mapping says where some memory is mapped. It is opaque outside this module.
type Mapping struct {
	host    Host
	address uint64
}

// MappedAt describes memory at an address of a host.
func MappedAt(host Host, address uint64) Mapping { return Mapping{host, address} }

// Locate is the inverse of MappedAt.
func Locate(m Mapping) (Host, uint64) { return m.host, m.address }
