// Package kvm is the Linux back end of package vmm, which is the way to use it.
//
// KVM ties a VM to the address space that made it, so every ioctl on a VM goes in a batch to the
// process that maps its memory.
//
// Lock order: vm.irqMu or vm.bellMu, then whatever the Bus or the memory's host takes.
package kvm
