package hv

import (
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Backend is a hypervisor that may not be open yet. Embedders get it as vmm.Backend, so it has no methods.
type Backend struct {
	open func() (Hypervisor, error)

	mu     sync.Mutex
	opened Hypervisor
}

// NewBackend does no I/O.
func NewBackend(open func() (Hypervisor, error)) *Backend { return &Backend{open: open} }

// Open returns this process's one handle on the hypervisor. A failure is not remembered, as the user may fix its cause.
func Open(b *Backend) (Hypervisor, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open == nil {
		return nil, fault.New(fault.Invalid, "the back end is empty; take it from package kvm or hvf")
	}
	if b.opened == nil {
		opened, err := b.open()
		if err != nil {
			return nil, err
		}
		b.opened = opened
	}
	return b.opened, nil
}

// Check fails unless the back end can run Linux here.
func Check(b *Backend) error {
	hypervisor, err := Open(b)
	if err != nil {
		return err
	}
	return hypervisor.CheckLinux()
}
