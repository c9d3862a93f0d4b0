package kvm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// ioapic is an 82093AA with edge-triggered pins only. Keeping it out of the kernel also keeps
// out the PIC and the PIT, which are slow to create and to destroy.
type ioapic struct {
	ID, Selected uint32
	Pending      uint32 // edges that came while their pin was masked
	Entries      [ioapicPins]uint64
}

const (
	ioapicPins   = 24
	ioapicSelect = 0x00
	ioapicWindow = 0x10
	firstEntry   = 0x10 // register number
	entryMasked  = 1 << 16
	entryStatus  = 1<<12 | 1<<14 // read-only bits
)

func newIOAPIC() (c ioapic) {
	for pin := range c.Entries {
		c.Entries[pin] = entryMasked
	}
	return c
}

// admit reports whether an edge can be delivered now, and otherwise keeps it for later.
func (c *ioapic) admit(pin int) bool {
	if c.Entries[pin]&entryMasked != 0 {
		c.Pending |= 1 << pin
		return false
	}
	return true
}

// message gives a pin's entry as an MSI (Intel SDM volume 3, "Message Signalled Interrupts").
func (c *ioapic) message(pin int) (address, data uint64) {
	entry := c.Entries[pin]
	return hv.LAPICAddress | entry>>56<<12 | entry>>11&1<<2, entry & 0x7ff
}

func (c *ioapic) read(offset uint64) uint32 {
	switch register := c.Selected; {
	case offset == ioapicSelect:
		return register
	case offset != ioapicWindow:
	case register == 0 || register == 2:
		return c.ID
	case register == 1:
		return (ioapicPins-1)<<16 | 0x11
	case register-firstEntry < 2*ioapicPins:
		return uint32(c.Entries[(register-firstEntry)/2] >> (32 * (register & 1)))
	}
	return 0
}

// write returns the pin whose entry it wrote, if any.
func (c *ioapic) write(offset uint64, value uint32) (pin int, wrote bool) {
	switch register := c.Selected; {
	case offset == ioapicSelect:
		c.Selected = value & 0xff
	case offset != ioapicWindow:
	case register == 0:
		c.ID = value & 0xff000000
	case register-firstEntry < 2*ioapicPins:
		pin, shift := int(register-firstEntry)/2, 32*(register&1)
		c.Entries[pin] = (c.Entries[pin]&^(0xffffffff<<shift) | uint64(value)<<shift) &^ entryStatus
		return pin, true
	}
	return 0, false
}

// controllerAccess handles an MMIO access if it is the IOAPIC's.
func (v *vm) controllerAccess(address uint64, data []byte, isWrite bool) bool {
	offset := address - hv.IOAPICAddress
	if offset >= 0x1000 {
		return false
	}
	v.irqMu.Lock()
	defer v.irqMu.Unlock()
	var word [8]byte
	if !isWrite {
		le.PutUint32(word[:], v.arch.read(offset))
		copy(data, word[:])
		return true
	}
	copy(word[:], data)
	pin, wrote := v.arch.write(offset, le.Uint32(word[:]))
	// A masked pin raises nothing, so its route can wait until it is unmasked.
	if !wrote || v.arch.Entries[pin]&entryMasked != 0 {
		return true
	}
	b := new(space.Batch)
	if v.irqFDs[pin] != nil {
		v.route(b)
	}
	if v.arch.Pending&(1<<pin) != 0 {
		v.arch.Pending &^= 1 << pin
		v.inject(b, pin)
	}
	if err := v.host.Run(b); err != nil {
		v.board.Bus.Stopped(err)
	}
	return true
}

// inject appends a call that raises a line. KVM refuses a message that no APIC takes, which is
// the guest's own affair. Needs irqMu.
func (v *vm) inject(b *space.Batch, line int) {
	address, data := v.arch.message(line)
	signalMSI.try(b, v.fd, b.Words(address, data, 0, 0))
}

// route appends a call that gives each irqfd's line its current message. Needs irqMu.
func (v *vm) route(b *space.Batch) {
	table := []uint64{uint64(len(v.board.Lines))}
	for _, line := range v.board.Lines {
		address, data := v.arch.message(line)
		table = append(table, pair(uint32(line), routeMSI), 0, address, data, 0, 0) // struct kvm_irq_routing_entry
	}
	setGSIRouting.write(b, v.fd, table...)
}
