package kvm

import (
	"golang.org/x/sys/unix"
)

// hostCPU is what this host can offer a guest.
type hostCPU struct {
	cpuid      cpuid
	tscKHz     uint32
	scalesTSC  bool
	msrs       []uint32          // those that hold vCPU state, but for the TSC
	resetValue map[uint32]uint64 // of each of msrs
}

func (*hostCPU) vmType() uint64 { return 0 }

// probe learns from a VM that never runs. That VM stays open: the host kernel patches its own
// code when the first VM or disabled APIC appears, and no fork should wait for that.
func (h *hostCPU) probe(device int) (err error) {
	supported := make([]byte, 8+maxLeaves*cpuidEntrySize)
	le.PutUint32(supported, maxLeaves)
	if _, err := getSupportedCPUID.here(device, supported); err != nil {
		return err
	}
	table, _ := decodeCPUID(supported) // the kernel wrote it
	h.cpuid = table.forGuests()
	scales, _ := checkExtension.hereInt(device, capTSCControl) // a failure gives 0, which means no
	h.scalesTSC = scales > 0

	vm, err := createVM.here(device, nil)
	if err != nil {
		return err
	}
	vcpu := -1
	defer func() {
		if err != nil {
			unix.Close(vcpu)
			unix.Close(vm)
		}
	}()
	split := make([]byte, enableCap.size())
	le.PutUint32(split, capSplitIRQChip)
	if _, err := enableCap.here(vm, split); err != nil {
		return err
	}
	created, err := createVCPU.here(vm, nil)
	if err != nil {
		return err
	}
	vcpu = created
	if _, err := setCPUID.here(vcpu, h.cpuid.forCPU(0, 1).encode()); err != nil {
		return err
	}
	khz, err := getTSCKHz.here(vcpu, nil)
	if err != nil {
		return err
	}
	h.tscKHz = uint32(khz)
	return h.probeMSRs(device, vcpu)
}

// probeMSRs starts from KVM's own list, since a hand-written one goes stale. It keeps each MSR
// that can be read with the features that we offer.
func (h *hostCPU) probeMSRs(device, vcpu int) error {
	const maxMSRs = 1024
	list := make([]byte, 4+4*maxMSRs)
	le.PutUint32(list, maxMSRs)
	if _, err := getMSRIndexList.here(device, list); err != nil {
		return err
	}
	h.resetValue = map[uint32]uint64{}
	for i := range le.Uint32(list) {
		index := le.Uint32(list[4+4*i:])
		if !holdsState(index) {
			continue
		}
		one := encodeMSRs([]msr{{index: index}})
		if read, err := getMSRs.here(vcpu, one); err == nil && read == 1 {
			h.msrs = append(h.msrs, index)
			h.resetValue[index] = decodeMSRs(one)[0].value
		}
	}
	return nil
}

func holdsState(index uint32) bool {
	switch {
	case index == msrTSC: // read apart, next to kvmclock
	case index == 0x11 || index == 0x12: // legacy names of the kvmclock MSRs
	case index == 0x4b564d00: // writing it asks for the wall clock once; nothing reads it back
	case index >= 0x480 && index <= 0x493: // VMX capabilities, and VMX is hidden
	case index>>16 == 0x4000: // Hyper-V's, which is not offered
	default:
		return true
	}
	return false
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
