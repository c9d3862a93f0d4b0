// Package kvm is the Linux back end of package vmm, for x86-64 and arm64. It needs access to /dev/kvm, and no root.
// It builds on macOS too, where [Check] fails.
//
// KVM ties a VM to the address space that made it, so every ioctl on a VM goes in a batch to the
// process that maps its memory.
//
// Lock order: vm.irqMu or vm.bellMu, then whatever the Bus or the memory's host takes.
package kvm

import "github.com/kosa8-vmm/kosa8/internal/machine/hv"

var backend = hv.NewBackend(openHost)

// Backend returns KVM as a *vmm.Backend, for a vmm.Config.
func Backend() *hv.Backend { return backend }

// Check reports whether KVM can run a Linux guest on this host, and if not, why and what to do.
func Check() error { return hv.Check(backend) }
