// Package hvf is the macOS back end of package vmm. It drives Hypervisor.framework on Apple silicon with macOS 15 or
// later, without cgo. It builds on Linux too, where [Check] fails.
//
// The framework allows one VM in a process, and ties each vCPU to the thread that made it. Only
// host_darwin.go needs a Mac: the rest is tested on Linux against a strict imitation.
//
// Lock order: hypervisor.trialMu, then any one of vm.powerMu, vm.openMu and ram.mu.
package hvf

import "github.com/kosa8-vmm/kosa8/internal/machine/hv"

var backend = hv.NewBackend(func() (hv.Hypervisor, error) { return open(thisHost()) })

// Backend returns Hypervisor.framework as a *vmm.Backend, for a vmm.Config.
func Backend() *hv.Backend { return backend }

// Check reports whether Hypervisor.framework can run a Linux guest on this host, and if not, why and what to do.
func Check() error { return hv.Check(backend) }
