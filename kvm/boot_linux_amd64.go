package kvm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// archVM is the part of a VM's state that lives on our side.
type archVM struct {
	ioapic
	cpuid  cpuid // as the guest saw it at boot, without topology
	tscKHz uint32
}

func beforeVCPUs(b *space.Batch, vm space.Result) {
	enableCap.write(b, vm, capSplitIRQChip, ioapicPins)
	// AMD's oldest counters need no CPUID bit. This fails where KVM has none to give, and before Linux 5.18.
	noCounters := b.Reserve(enableCap.size())
	le.PutUint64(b.Bytes(noCounters), capPMU)
	le.PutUint64(b.Bytes(noCounters)[8:], pmuDisable)
	enableCap.try(b, vm, noCounters)
}

// identify appends the calls that must precede all other state, as they decide what is legal.
func (h *hypervisor) identify(b *space.Batch, arch archVM, vcpus []space.Result) {
	for id, fd := range vcpus {
		setCPUID.on(b, fd, b.Put(arch.cpuid.forCPU(uint32(id), uint32(len(vcpus))).encode()))
		if h.cpu.scalesTSC && arch.tscKHz != h.cpu.tscKHz {
			setTSCKHz.on(b, fd, space.Int(arch.tscKHz))
		}
	}
}

func (h *hypervisor) Boot(board hv.Board, entry hv.Entry) (hv.VM, error) {
	const msrMiscEnable, fastStrings = 0x1a0, 1
	arch := archVM{newIOAPIC(), h.cpu.cpuid, h.cpu.tscKHz}
	if board.Baseline != "" {
		var err error
		if arch.cpuid, err = arch.cpuid.limitedTo(board); err != nil {
			return nil, err
		}
	}
	v, err := h.create(board, arch, func(b *space.Batch, _ space.Result, vcpus []space.Result) {
		h.identify(b, arch, vcpus)
		for _, fd := range vcpus { // as firmware would; without it Linux avoids rep movs
			addMSRCall(b, setMSRs, fd, msr{msrMiscEnable, h.cpu.resetValue[msrMiscEnable] | fastStrings})
		}
		setSregs.on(b, vcpus[0], b.Put(longMode(entry)))
		regs := make([]byte, setRegs.size())
		le.PutUint64(regs[regsRIP:], entry.PC)
		le.PutUint64(regs[regsRSI:], entry.Arg)
		le.PutUint64(regs[regsRFLAGS:], 2|uint64(privilege(entry))<<12)
		setRegs.on(b, vcpus[0], b.Put(regs))
	})
	if err != nil {
		return nil, err
	}
	return v, nil
}

func privilege(entry hv.Entry) byte {
	if entry.User {
		return 3
	}
	return 0
}

// longMode makes the struct kvm_sregs of a flat 64-bit start.
func longMode(entry hv.Entry) []byte {
	const (
		codeType, dataType, busyTSSType = 0xb, 3, 0xb
		protectedPaged                  = 1<<31 | 1<<16 | 1<<5 | 1<<4 | 1<<1 | 1 // PG, WP, NE, ET, MP, PE
		physicalAddressExtension        = 1 << 5
		longModeActive                  = 1<<10 | 1<<8
		apicEnabledOnBootCPU            = 1<<11 | 1<<8
	)
	sregs, ring := make([]byte, setSregs.size()), privilege(entry)
	// attributes are type, present, dpl, db, s, l, g, avl and unusable, as in struct kvm_segment.
	segment := func(n int, limit uint32, selector uint16, attributes ...byte) {
		at := sregs[n*segmentSize:]
		le.PutUint32(at[8:], limit)
		le.PutUint16(at[12:], selector)
		copy(at[14:], attributes)
	}
	code, data := uint16(hv.CodeSelector), uint16(hv.DataSelector)
	if entry.User {
		code, data = 0x33, 0x2b // Linux's own, which lets a PVM host run the guest directly
	}
	segment(0, 0xffffffff, code, codeType, 1, ring, 0, 1, 1, 1)
	for n := 1; n <= 5; n++ {
		segment(n, 0xffffffff, data, dataType, 1, ring, 1, 1, 0, 1)
	}
	segment(6, 0xffff, 0, busyTSSType, 1)
	segment(7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1)
	le.PutUint64(sregs[sregsGDT:], entry.GDT)
	le.PutUint16(sregs[sregsGDT+8:], hv.DataSelector+7)
	le.PutUint64(sregs[sregsCR0:], protectedPaged)
	le.PutUint64(sregs[sregsCR3:], entry.PageTable)
	le.PutUint64(sregs[sregsCR4:], physicalAddressExtension)
	le.PutUint64(sregs[sregsEFER:], longModeActive)
	le.PutUint64(sregs[sregsAPICBase:], hv.LAPICAddress|apicEnabledOnBootCPU)
	return sregs
}
