package kvm

import (
	"fmt"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// registerID names a register to KVM_GET_ONE_REG.
type registerID uint64

type register struct {
	id    registerID
	value []byte
}

func (id registerID) size() int { return 1 << (id >> regSizeShift & 0xf) }

// isIdentity reports whether the register describes the CPU, so that a guest cannot change it.
func (id registerID) isIdentity() bool {
	const op0AndCRn, identification = 0xc780, 0xc000
	switch id & regClassMask {
	case regClassCache, regClassFirmware, regClassServices:
		return true
	case regClassSystem:
		return id&op0AndCRn == identification && id != regMPIDR && id != regCacheSelector
	}
	return false
}

// isCounter reports whether the register is a clock, which all of a VM's vCPUs share.
func (id registerID) isCounter() bool { return id == regVirtualCount || id == regPhysicalCount }

// featureField returns the bits of ID_AA64MMFR3_EL1 that say whether a CPU has the register, or 0.
func (id registerID) featureField() uint64 {
	const system = 0x6030000000130000
	switch id - system {
	case 0xc103: // TCR2_EL1
		return 0xf
	case 0xc512, 0xc513: // PIRE0_EL1 and PIR_EL1
		return 0xf << 8
	case 0xc514, 0xdd14: // POR_EL1 and POR_EL0
		return 0xf << 16
	}
	return 0
}

// withoutAbsent drops the registers of features that the guest never had. Older kernels list them on every CPU, and
// newer ones refuse them.
func withoutAbsent(registers, identity []register) []register {
	const memoryFeatures3 = 0x603000000013c03b
	var features uint64
	if i := slices.IndexFunc(identity, func(r register) bool { return r.id == memoryFeatures3 }); i >= 0 {
		features = le.Uint64(identity[i].value)
	}
	return slices.DeleteFunc(registers, func(r register) bool {
		field := r.id.featureField()
		return field != 0 && features&field == 0
	})
}

// String names a system register as assemblers do.
func (id registerID) String() string {
	if id&regClassMask != regClassSystem {
		return fmt.Sprintf("%#x", uint64(id))
	}
	n := uint16(id)
	return fmt.Sprintf("S%d_%d_C%d_C%d_%d", n>>14, n>>11&7, n>>7&15, n>>3&15, n&7)
}

func encodeWords(words ...uint64) (data []byte) {
	for _, word := range words {
		data = le.AppendUint64(data, word)
	}
	return data
}

// access appends a KVM_GET_ONE_REG or a KVM_SET_ONE_REG.
func (id registerID) access(b *space.Batch, r request, vcpu space.Arg, value space.Buffer) space.Buffer {
	arg := b.Words(uint64(id), 0)
	b.Point(arg, oneRegAddress, value)
	r.on(b, vcpu, arg)
	return value
}

func (r register) set(b *space.Batch, vcpu space.Arg) {
	r.id.access(b, setOneReg, vcpu, b.Put(r.value))
}

// readRegisters appends calls that read registers. Once they have run, encoded gives the result.
func readRegisters(b *space.Batch, vcpu space.Arg, ids []registerID) (encoded func() []byte) {
	values := make([]space.Buffer, len(ids))
	for i, id := range ids {
		values[i] = id.access(b, getOneReg, vcpu, b.Reserve(id.size()))
	}
	return func() []byte {
		data := make([]byte, 0, 24*len(ids))
		for i, id := range ids {
			data = register{id, b.Bytes(values[i])}.appendTo(data)
		}
		return data
	}
}

func (r register) appendTo(data []byte) []byte {
	return append(le.AppendUint64(data, uint64(r.id)), r.value...)
}

func encodeRegisters(registers []register) (data []byte) {
	for _, r := range registers {
		data = r.appendTo(data)
	}
	return data
}

// registers reads a section of ids that are each followed by a value.
func (r *sectionReader) registers() []register {
	data := r.next()
	registers := make([]register, 0, len(data)/16)
	for len(data) >= 8 {
		id := registerID(le.Uint64(data))
		if id.size() > len(data)-8 {
			break
		}
		registers = append(registers, register{id, data[8:][:id.size()]})
		data = data[8+id.size():]
	}
	r.damaged = r.damaged || len(data) > 0
	return registers
}
