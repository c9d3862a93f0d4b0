package kvm

import "github.com/kosa8-vmm/kosa8/internal/machine/space"

// hostCPU is what this host can offer a guest.
type hostCPU struct {
	cpuid      cpuid
	tscKHz     uint32
	scalesTSC  bool
	msrs       []uint32          // those that hold vCPU state, but for the TSC
	resetValue map[uint32]uint64 // of each of msrs
}

func (*hostCPU) vmType() uint64 { return 0 }

func (h *hostCPU) probe(scratch space.Host) error {
	const maxMSRs = 1024
	b, device := new(space.Batch), scratch.Device()
	supported := getSupportedCPUID.list(b, device, maxLeaves, cpuidEntrySize)
	msrs := getMSRIndexList.list(b, device, maxMSRs, 4)
	scales := checkExtension.on(b, device, space.Int(capTSCControl))
	vm := createVM.on(b, device, space.Int(h.vmType()))
	beforeVCPUs(b, vm)
	vcpu := createVCPU.on(b, vm, space.Int(0))
	khz := getTSCKHz.on(b, vcpu, space.Int(0))
	if err := scratch.Run(b); err != nil {
		return err
	}
	table, _ := decodeCPUID(b.Bytes(supported)) // the kernel wrote it
	h.cpuid, h.scalesTSC, h.tscKHz = table.forGuests(), b.Value(scales) > 0, uint32(b.Value(khz))
	return h.probeMSRs(scratch, b.Value(vcpu), b.Bytes(msrs))
}

// probeMSRs starts from KVM's own list, since a hand-written one goes stale. It keeps each MSR
// that can be read with the features that we offer.
func (h *hostCPU) probeMSRs(scratch space.Host, vcpu space.Int, list []byte) error {
	b := new(space.Batch)
	setCPUID.on(b, vcpu, b.Put(h.cpuid.forCPU(0, 1).encode()))
	var reads []msrCall
	for i := range le.Uint32(list) {
		if index := le.Uint32(list[4+4*i:]); holdsState(index) {
			buffer := b.Put(encodeMSRs([]msr{{index: index}}))
			reads = append(reads, msrCall{buffer, getMSRs.try(b, vcpu, buffer)})
		}
	}
	err := scratch.Run(b)
	h.resetValue = map[uint32]uint64{}
	for _, read := range reads {
		if m := decodeMSRs(b.Bytes(read.buffer))[0]; b.Value(read.result) == 1 {
			h.msrs, h.resetValue[m.index] = append(h.msrs, m.index), m.value
		}
	}
	return err
}

func holdsState(index uint32) bool {
	switch {
	case index == msrTSC: // read apart, next to kvmclock
	case index == 0x11 || index == 0x12: // legacy names of the kvmclock MSRs
	case index == 0x4b564d00: // writing it asks for the wall clock once; nothing reads it back
	case index >= 0x480 && index <= 0x493: // VMX capabilities, and VMX is hidden
	case index>>16 == 0x4000: // Hyper-V's, which is not offered
	case isAMDCounter(index):
	default:
		return true
	}
	return false
}

func isAMDCounter(index uint32) bool {
	return index >= 0xc0010000 && index <= 0xc0010007 || index >= 0xc0010200 && index <= 0xc001020b
}

type msr struct {
	index uint32
	value uint64
}

// encodeMSRs makes a struct kvm_msrs.
func encodeMSRs(msrs []msr) []byte {
	data := le.AppendUint64(make([]byte, 0, 8+len(msrs)*msrEntrySize), uint64(len(msrs)))
	for _, m := range msrs {
		data = le.AppendUint64(le.AppendUint64(data, uint64(m.index)), m.value)
	}
	return data
}

// decodeMSRs goes by the length of data, and ignores the count in it.
func decodeMSRs(data []byte) (msrs []msr) {
	for at := 8; at+msrEntrySize <= len(data); at += msrEntrySize {
		msrs = append(msrs, msr{le.Uint32(data[at:]), le.Uint64(data[at+8:])})
	}
	return msrs
}
