package kvm

import (
	"math"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// gicRegister is one attribute of the kernel's GICv3 (Documentation/virt/kvm/devices/arm-vgic-v3.rst).
// Its value always travels in 64 bits, of which KVM may use only the low half.
type gicRegister struct {
	group uint32
	attr  uint64
}

// Offsets in the distributor. A redistributor has the same ones from privateFrame on.
const (
	gicCTLR       = 0x0000
	gicIGROUPR    = 0x0080
	gicISENABLER  = 0x0100
	gicICENABLER  = 0x0180
	gicISPENDR    = 0x0200
	gicISACTIVER  = 0x0300
	gicIPRIORITYR = 0x0400
	gicICFGR      = 0x0c00
	gicIROUTER    = 0x6000
	privateFrame  = 0x10000
)

// The CPU interface's system registers.
const (
	iccPMR     = 0xc230
	iccBPR0    = 0xc643
	iccAP0R0   = 0xc644
	iccAP1R0   = 0xc648
	iccBPR1    = 0xc663
	iccCTLR    = 0xc664
	iccSRE     = 0xc665
	iccIGRPEN0 = 0xc666
	iccIGRPEN1 = 0xc667

	iccCapabilities = 0xff00 // the bits of iccCTLR that the host fixes
)

// interruptRegisters lists the words that hold the state of count interrupts. How an interrupt
// is triggered decides what pending means, so the configuration comes before.
func interruptRegisters(group uint32, frame, first, count uint64) (list []gicRegister) {
	for _, array := range []struct{ offset, bits uint64 }{
		{gicIGROUPR, 1}, {gicICFGR, 2}, {gicIPRIORITYR, 8}, {gicISENABLER, 1}, {gicISPENDR, 1}, {gicISACTIVER, 1},
	} {
		for bit := first * array.bits; bit < (first+count)*array.bits; bit += 32 {
			list = append(list, gicRegister{group, frame + array.offset + bit/8})
		}
	}
	return list
}

// distributorRegisters is in the order of writing. Our lines carry only edges, so they have no
// level to save, and no vCPU has an affinity that needs the upper half of a route.
var distributorRegisters = func() []gicRegister {
	list := []gicRegister{{gicDistributor, gicCTLR}}
	for line := range uint64(hv.GICLines) {
		list = append(list, gicRegister{gicDistributor, gicIROUTER + 8*(hv.GICFirstShared+line)})
	}
	return append(list, interruptRegisters(gicDistributor, 0, hv.GICFirstShared, hv.GICLines)...)
}()

// privateRegisters is one vCPU's share of a GIC with these capabilities, in the order of writing.
func privateRegisters(capabilities uint64) []gicRegister {
	list := interruptRegisters(gicRedistributor, privateFrame, 0, hv.GICFirstShared)
	list = append(list, gicRegister{gicLineLevels, 0})
	for _, r := range []uint64{iccSRE, iccCTLR, iccPMR, iccBPR0, iccBPR1, iccIGRPEN0, iccIGRPEN1} {
		list = append(list, gicRegister{gicCPUInterface, r})
	}
	priorityBits := min(max(capabilities>>8&7+1, 5), 7)
	for n := range uint64(1) << (priorityBits - 5) { // one active bit for each level, 32 to a register
		list = append(list, gicRegister{gicCPUInterface, iccAP0R0 + n}, gicRegister{gicCPUInterface, iccAP1R0 + n})
	}
	return list
}

// setUpGIC appends what a new GIC is told, once all vCPUs exist.
func setUpGIC(b *space.Batch, gic space.Int) {
	gicRegister{gicAddresses, addressOfDistributor}.access(b, setDeviceAttr, gic, 0, hv.GICDistributor)
	gicRegister{gicAddresses, addressOfRedistributors}.access(b, setDeviceAttr, gic, 0, hv.GICRedistributors)
	gicRegister{gicInterruptCount, 0}.access(b, setDeviceAttr, gic, 0, hv.GICFirstShared+hv.GICLines)
	gicRegister{gicControl, controlInit}.access(b, setDeviceAttr, gic, 0, 0)
}

// access appends a KVM_GET_DEVICE_ATTR or KVM_SET_DEVICE_ATTR, and returns the value's buffer.
func (g gicRegister) access(b *space.Batch, r request, gic space.Int, cpu int, value uint64) space.Buffer {
	arg, buffer := b.Words(pair(0, g.group), hv.Affinity(cpu)<<32|g.attr, 0), b.Words(value)
	b.Point(arg, attrAddress, buffer)
	r.on(b, gic, arg)
	return buffer
}

// readGIC appends calls that read registers. Once they have run, encoded gives the result.
func (v *vm) readGIC(b *space.Batch, cpu int, list []gicRegister) (encoded func() []byte) {
	values := make([]space.Buffer, len(list))
	for i, g := range list {
		values[i] = g.access(b, getDeviceAttr, v.arch.gic, cpu, 0)
	}
	return func() []byte {
		data := make([]byte, 0, 8*len(list))
		for _, value := range values {
			data = append(data, b.Bytes(value)...)
		}
		return data
	}
}

// writeGIC appends calls that give a new GIC what readGIC read.
func (v *vm) writeGIC(b *space.Batch, cpu int, list []gicRegister, values []byte) {
	for i, g := range list {
		if g.attr == privateFrame+gicISENABLER { // a write only sets bits, and some start set
			gicRegister{g.group, privateFrame + gicICENABLER}.access(b, setDeviceAttr, v.arch.gic, cpu, math.MaxUint32)
		}
		g.access(b, setDeviceAttr, v.arch.gic, cpu, le.Uint64(values[8*i:]))
	}
}

// inject appends calls that raise an edge. The line is lowered again, since it would stay pending
// while the guest has it set up as a level. Needs irqMu.
func (v *vm) inject(b *space.Batch, line int) {
	irq := uint32(irqTypeShared | (hv.GICFirstShared + line))
	setIRQLine.write(b, v.fd, pair(irq, 1))
	setIRQLine.write(b, v.fd, pair(irq, 0))
}

// The kernel holds the whole GIC: it keeps masked edges, routes irqfds and answers the guest.

func (*archVM) admit(int) bool                         { return true }
func (*vm) route(*space.Batch)                         {}
func (*vm) controllerAccess(uint64, []byte, bool) bool { return false }
