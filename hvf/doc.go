// Package hvf is the macOS back end of package vmm, which is the way to use it. It drives
// Hypervisor.framework on Apple silicon with macOS 15 or later, without cgo.
//
// The framework allows one VM in a process, and ties each vCPU to the thread that made it. Only
// host_darwin.go needs a Mac: the rest is tested on Linux against a strict imitation.
//
// Lock order: hypervisor.trialMu, then any one of vm.powerMu, vm.openMu and ram.mu.
package hvf
