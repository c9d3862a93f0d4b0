package kvm

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// hostCPU is what this host can offer a guest.
type hostCPU struct {
	addressBits uint64 // of guest physical addresses
	sizesVMs    bool   // whether KVM can be told addressBits
	target      uint32
	traits

	// Each register that KVM lists is in one of these, since a hand-written list goes stale.
	identity        []register
	counters, state []registerID
	resetValue      map[registerID][]byte

	gicPrivate []gicRegister
}

// traits are what a guest relies on, and no register of its vCPUs can change.
type traits struct{ counterHz, gicCapabilities uint64 }

func (h *hostCPU) vmType() uint64 {
	if h.sizesVMs {
		return h.addressBits
	}
	return 0
}

// vcpuInit is a struct kvm_vcpu_init. It leaves out SVE, the PMU and pointer authentication,
// which would each add to the state that every fork copies.
func (h *hostCPU) vcpuInit() []byte { return encodeWords(pair(h.target, featurePSCI), 0, 0, 0) }

// scratchVM is a VM in this process that has one vCPU and never runs.
type scratchVM struct{ vm, vcpu, gic int }

func (s scratchVM) close() {
	for _, fd := range []int{s.gic, s.vcpu, s.vm} {
		if fd >= 0 {
			unix.Close(fd)
		}
	}
}

// build follows the order in which real VMs are made, so that registers start the same.
func (s *scratchVM) build(device int, h *hostCPU) error {
	*s = scratchVM{-1, -1, -1}
	vm, err := createVM.hereInt(device, int(h.vmType()))
	if err != nil {
		return err
	}
	s.vm = vm
	vcpu, err := createVCPU.here(vm, nil)
	if err != nil {
		return err
	}
	s.vcpu = vcpu
	gic := encodeWords(deviceGICv3, 0)
	if _, err := createDevice.here(vm, gic); err != nil {
		return fmt.Errorf("the host needs a GICv3 interrupt controller: %w", err)
	}
	s.gic = int(le.Uint32(gic[deviceFDField:]))
	if h.resetValue == nil {
		preferred := make([]byte, getPreferredTarget.size())
		if _, err := getPreferredTarget.here(vm, preferred); err != nil {
			return err
		}
		h.target = le.Uint32(preferred)
	}
	_, err = initVCPU.here(vcpu, h.vcpuInit())
	return err
}

// probe learns from a VM that never runs. That VM stays open: the host kernel sets its CPUs up
// when the first VM appears, and no fork should wait for that.
func (h *hostCPU) probe(device int) (err error) {
	const usualBits = 40
	limit, _ := checkExtension.hereInt(device, capIPASize) // a failure gives 0, which means usualBits only
	if h.addressBits, h.sizesVMs = usualBits, limit > 0; h.sizesVMs {
		h.addressBits = uint64(min(limit, usualBits))
	}
	var scratch scratchVM
	defer func() {
		if err != nil {
			scratch.close()
		}
	}()
	if err := scratch.build(device, h); err != nil {
		return err
	}
	value := make([]byte, 8)
	for _, step := range gicSetUp {
		if err := setDeviceAttr.hereIndirect(scratch.gic, encodeWords(step.value), pair(0, step.group), step.attr); err != nil {
			return err
		}
	}
	if err := getDeviceAttr.hereIndirect(scratch.gic, value, pair(0, gicCPUInterface), iccCTLR); err != nil {
		return err
	}
	h.traits = traits{counterFrequency(), le.Uint64(value) & iccCapabilities}
	h.gicPrivate = privateRegisters(h.gicCapabilities)
	return h.probeRegisters(scratch.vcpu)
}

func (h *hostCPU) probeRegisters(vcpu int) error {
	const maxRegisters = 2048
	list := make([]byte, 8+8*maxRegisters)
	le.PutUint64(list, maxRegisters)
	if _, err := getRegList.here(vcpu, list); err != nil {
		return err
	}
	h.resetValue = map[registerID][]byte{}
	for i := range le.Uint64(list) {
		id := registerID(le.Uint64(list[8+8*i:]))
		value := make([]byte, id.size())
		if err := getOneReg.hereIndirect(vcpu, value, uint64(id)); err != nil {
			return fmt.Errorf("register %v: %w", id, err)
		}
		h.resetValue[id] = value
		switch {
		case id.isIdentity():
			h.identity = append(h.identity, register{id, value})
		case id.isCounter():
			h.counters = append(h.counters, id)
		default:
			h.state = append(h.state, id)
		}
	}
	return nil
}

// changed keeps the registers that a new vCPU does not hold already.
func (h *hostCPU) changed(registers []register) (differing []register) {
	for _, r := range registers {
		if !bytes.Equal(r.value, h.resetValue[r.id]) {
			differing = append(differing, r)
		}
	}
	return differing
}

const sameCPU = "restore it on a host with the same kind of CPU and kernel"

// checkIdentity lets KVM judge another CPU's description, since it can hide some features.
func (h *hypervisor) checkIdentity(identity []register) error {
	differing := h.cpu.changed(identity)
	if len(differing) == 0 {
		return nil
	}
	var scratch scratchVM
	err := scratch.build(int(h.device.Fd()), &h.cpu)
	defer scratch.close()
	if err != nil {
		return err
	}
	for _, r := range differing {
		err := setOneReg.hereIndirect(scratch.vcpu, bytes.Clone(r.value), uint64(r.id))
		if errors.Is(err, unix.ENOMEM) {
			return err
		} else if err != nil {
			return fault.New(fault.Incompatible, "the machine was saved on a CPU that this host cannot present (register %v differs); %s", r.id, sameCPU)
		}
	}
	return nil
}
