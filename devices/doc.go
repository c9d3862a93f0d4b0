// Package devices holds the serial port and the virtio-mmio devices of package vmm, which is the
// way to use them. Nothing that a guest supplies is trusted.
//
// A device has a goroutine only while it has work. Requests are finished in the order in which
// they came and never held across a batch, so a quiet queue's whole state is one position.
//
// Lock order: Virtio.mu, then vsockModel.connsMu or netModel.inboxMu, then Virtio.schedule.
package devices
