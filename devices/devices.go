// Package devices describes what the guest of a vmm machine finds beside its CPUs and memory. It holds no locks.
//
//   - Each [Disk] of vmm.Config.Disks is a virtio block device: vda, vdb and so on.
//   - With vmm.Config.Network there is a virtio network card, whose Ethernet frames the host takes with
//     Machine.SetNetwork and sends with Machine.Deliver. Neither side sets or checks TCP and UDP checksums.
//   - A virtio vsock device is always there. The host connects with Machine.Dial, and the guest cannot call the host.
//   - The console is a 16550A serial port, ttyS0, that only sends. vmm.Config.Console receives its output.
//   - A virtio entropy device gives the guest random bytes.
//
// The virtio devices use the MMIO transport and packed rings, which Linux has from 5.0.
package devices

import (
	"io"

	"github.com/kosa8-vmm/kosa8/cow"
)

const (
	// MTU is the most bytes that a frame of the network card carries after its Ethernet header.
	MTU = 65520
	// GuestCID is the vsock context ID of every guest.
	GuestCID = 3
)

// Disk is a block device and its back end. Past the back end's end, or without one, the guest
// reads zeros and cannot write.
type Disk struct {
	// Writable is forked with the machine. The machine owns it, even if it fails to start.
	Writable *cow.Disk
	// ReadOnly is shared by all forks, and never closed. It must not change.
	ReadOnly io.ReaderAt
	// Size is what the guest sees, in bytes. If it is zero, it is that of Writable.
	Size int64
	// Protected tells the guest that it cannot write.
	Protected bool
}
