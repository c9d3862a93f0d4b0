// Package lab runs a command on an emulated Linux host that has an ordinary /dev/kvm, for machines that have none.
//
// The outer half (Run, Serve) starts QEMU. The inner half (Init) is the same program, as the lab's first process.
// They talk over one virtio serial port, which yamux splits into streams.
//
// Its locks (tunnel.mu, tunnel.outward) are never nested. The lab itself runs only on Linux.
package lab
