package kvm

import (
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// Nothing here maintains caches. KVM cleans a page when it maps it for the guest, and invalidates
// the instruction cache when the guest first runs code in it. That covers a loaded kernel, and also
// each page that copy-on-write replaces, because the copy is mapped afresh. After a device's write
// the guest does its own maintenance, as it would for coherent DMA.

// archVM is the part of a VM's state that lives on our side.
type archVM struct {
	identity []byte // the registers that describe the CPU, as the guest saw them at boot
	gic      space.Int
}

func beforeVCPUs(*space.Batch, space.Result) {}

// assemble makes a VM in two round trips, as KVM returns the GIC's descriptor in a buffer.
// fill appends the calls that give the VM its state.
func (h *hypervisor) assemble(board hv.Board, identity []register, fill func(*space.Batch, *vm)) (hv.VM, error) {
	for _, r := range board.RAM {
		if limit := uint64(1) << h.cpu.addressBits; r.Address+uint64(r.Size) > limit {
			return nil, fault.New(fault.Invalid, "this host's CPU can give a machine at most %d GiB of memory",
				(limit-r.Address)>>30)
		}
	}
	var first *space.Batch
	var device space.Buffer
	arch := archVM{identity: encodeRegisters(identity)}
	v, err := h.create(board, arch, func(b *space.Batch, vm space.Result, vcpus []space.Result) {
		first, device = b, b.Words(deviceGICv3, 0)
		createDevice.on(b, vm, device)
		init, differing := b.Put(h.cpu.vcpuInit()), h.cpu.changed(identity)
		for _, fd := range vcpus {
			initVCPU.on(b, fd, init)
			for _, r := range differing {
				r.set(b, fd)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	v.arch.gic = space.Int(le.Uint32(first.Bytes(device)[deviceFDField:]))
	b := new(space.Batch)
	setUpGIC(b, v.arch.gic)
	fill(b, v)
	if err := v.host.Run(b); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

func (h *hypervisor) Boot(board hv.Board, entry hv.Entry) (hv.VM, error) {
	return h.assemble(board, h.cpu.identity, func(b *space.Batch, v *vm) {
		first := v.vcpus[0].fd
		register{regPC, encodeWords(entry.PC)}.set(b, first)
		register{regX0, encodeWords(entry.Arg)}.set(b, first)
		register{regPSTATE, encodeWords(hv.StartPSTATE)}.set(b, first)
		for _, c := range v.vcpus[1:] { // until the guest starts them through PSCI
			setMPState.write(b, c.fd, mpStateStopped)
		}
	})
}
