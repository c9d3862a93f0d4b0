// Package space runs helper processes that hold memory and make system calls on request.
//
// A space has no runtime, only the stub in this package's assembly, so the host kernel can clone
// it safely and at the cost of its page tables alone.
//
// Lock order: thread.mu, then Space.mu.
package space

import "github.com/kosa8-vmm/kosa8/internal/base/fault"

// ErrNotAllowed means that this host's security settings rule spaces out.
var ErrNotAllowed = fault.New(fault.Unavailable, "this host does not allow helper address spaces")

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
type Mapping struct{ owner Owner }

// Owner is memory that can say where it is. It may be mapped only once a back end asks.
type Owner interface{ Locate() (Host, uint64) }

// OwnedBy describes an owner's memory.
func OwnedBy(owner Owner) Mapping { return Mapping{owner} }

// OwnerOf is the inverse of OwnedBy.
func OwnerOf(m Mapping) Owner { return m.owner }

// Locate returns where the memory is mapped.
func Locate(m Mapping) (Host, uint64) { return m.owner.Locate() }
