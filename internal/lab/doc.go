// Package lab runs a command on an emulated Linux host that has an ordinary /dev/kvm, for machines that have none.
//
// The outer half (Run, Up) starts QEMU. The inner half (Init) is the same program, as the lab's first process.
// They talk over one virtio serial port, which yamux splits into streams.
//
// Its locks (tunnel.mu, console.mu) are leaves. The lab itself runs only on Linux.
package lab
