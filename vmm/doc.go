// Package vmm runs one microVM, and forks it while it runs. It knows nothing of containers.
//
// [Boot] starts a Linux guest. [Machine.Fork] copies its memory, vCPUs, devices and disks at one
// instant, without copying data. A [Checkpoint] holds such an instant: it can be forked any
// number of times, or stored and brought back with [Restore].
//
// The guest's kernel needs virtio-mmio with packed rings (Linux 5.0 or later).
//
// Lock order: Machine.mu or Checkpoint.mu, then the devices', the back end's and the memory's.
// Machine.disksMu and console.mu are taken last.
package vmm
