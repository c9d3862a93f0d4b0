package kvm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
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

// counterFrequency is the rate of the system counter in hertz. KVM cannot change it for a guest.
func counterFrequency() uint64

// addScratchVM appends calls that make a VM with one vCPU, in the order of real VMs so that registers start the same.
func (h *hostCPU) addScratchVM(b *space.Batch, device space.Int) (vm, vcpu space.Result, gic space.Buffer) {
	vm = createVM.on(b, device, space.Int(h.vmType()))
	vcpu, gic = createVCPU.on(b, vm, space.Int(0)), b.Words(deviceGICv3, 0)
	request{"the host needs a GICv3 interrupt controller: " + createDevice.name, createDevice.code}.on(b, vm, gic)
	return vm, vcpu, gic
}

func (h *hostCPU) probe(scratch space.Host) error {
	const usualBits = 40
	b := new(space.Batch)
	limit := checkExtension.on(b, scratch.Device(), space.Int(capIPASize)) // 0 means usualBits only
	if err := scratch.Run(b); err != nil {
		return err
	}
	h.addressBits, h.sizesVMs = uint64(min(cmp.Or(b.Value(limit), usualBits), usualBits)), b.Value(limit) > 0

	b = new(space.Batch)
	vm, vcpu, gic := h.addScratchVM(b, scratch.Device())
	preferred := getPreferredTarget.read(b, vm)
	if err := scratch.Run(b); err != nil {
		return err
	}
	h.target = le.Uint32(b.Bytes(preferred))
	return h.probeRegisters(scratch, b.Value(vcpu), space.Int(le.Uint32(b.Bytes(gic)[deviceFDField:])))
}

func (h *hostCPU) probeRegisters(scratch space.Host, vcpu, gic space.Int) error {
	const maxRegisters = 2048
	b := new(space.Batch)
	initVCPU.on(b, vcpu, b.Put(h.vcpuInit()))
	setUpGIC(b, gic)
	control := gicRegister{gicCPUInterface, iccCTLR}.access(b, getDeviceAttr, gic, 0, 0)
	list := getRegList.list(b, vcpu, maxRegisters, 8)
	if err := scratch.Run(b); err != nil {
		return err
	}
	h.traits = traits{counterFrequency(), le.Uint64(b.Bytes(control)) & iccCapabilities}
	h.gicPrivate, h.resetValue = privateRegisters(h.gicCapabilities), map[registerID][]byte{}
	for i := range le.Uint64(b.Bytes(list)) {
		id, one := registerID(le.Uint64(b.Bytes(list)[8+8*i:])), new(space.Batch)
		value := id.access(one, getOneReg, vcpu, one.Reserve(id.size()))
		if err := scratch.Run(one); err != nil {
			return fmt.Errorf("register %v: %w", id, err)
		}
		h.resetValue[id] = one.Bytes(value)
		switch {
		case id.isIdentity():
			h.identity = append(h.identity, register{id, h.resetValue[id]})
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
	scratch, b := space.NewLocal(h.device, nil), new(space.Batch)
	defer scratch.Close()
	_, vcpu, _ := h.cpu.addScratchVM(b, scratch.Device())
	initVCPU.on(b, vcpu, b.Put(h.cpu.vcpuInit()))
	if err := scratch.Run(b); err != nil {
		return err
	}
	for _, r := range differing {
		one := new(space.Batch)
		r.set(one, b.Value(vcpu))
		err := scratch.Run(one)
		if errors.Is(err, unix.ENOMEM) {
			return err
		} else if err != nil {
			return fault.New(fault.Incompatible,
				"the machine was saved on a CPU that this host cannot present (register %v differs); %s", r.id, sameCPU)
		}
	}
	return nil
}
