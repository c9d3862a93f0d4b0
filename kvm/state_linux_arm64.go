package kvm

import (
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

type vcpuState struct {
	power, events []byte
	registers     []register
	gic           []byte // a value for each of privateRegisters
}

// state is in the order of its sections. The counters come first, as Resume needs nothing else.
type state struct {
	counters []register
	traits
	identity    []register
	distributor []byte // a value for each of distributorRegisters
	vcpus       []vcpuState
}

func decodeState(data []byte, cpus int) (*state, error) {
	r, s := sectionReader{rest: data}, &state{vcpus: make([]vcpuState, cpus)}
	s.counters = r.registers()
	fixed := r.exactly(16)
	s.traits = traits{le.Uint64(fixed), le.Uint64(fixed[8:])}
	s.identity = r.registers()
	s.distributor = r.exactly(8 * len(distributorRegisters))
	private := len(privateRegisters(s.gicCapabilities))
	for i := range s.vcpus {
		power, events := r.exactly(getMPState.size()), r.exactly(getEvents.size())
		s.vcpus[i] = vcpuState{power, events, withoutAbsent(r.registers(), s.identity), r.exactly(8 * private)}
	}
	return s, r.finish()
}

// Save takes one round trip.
func (v *vm) Save() ([]byte, error) {
	v.irqMu.Lock()
	defer v.irqMu.Unlock()
	b := new(space.Batch)
	v.settleInterrupts(b)
	read := func(r request, fd space.Int) func() []byte {
		buffer := r.read(b, fd)
		return func() []byte { return b.Bytes(buffer) }
	}
	sections := []func() []byte{
		readRegisters(b, v.vcpus[0].fd, v.cpu.counters),
		func() []byte { return encodeWords(v.cpu.counterHz, v.cpu.gicCapabilities) },
		func() []byte { return v.arch.identity },
		v.readGIC(b, 0, distributorRegisters),
	}
	for i, c := range v.vcpus {
		sections = append(sections, read(getMPState, c.fd), read(getEvents, c.fd),
			readRegisters(b, c.fd, v.cpu.state), v.readGIC(b, i, v.cpu.gicPrivate))
	}
	if err := v.host.Run(b); err != nil {
		return nil, err
	}
	data := make([]byte, 0, (1+len(v.vcpus))*4<<10)
	for _, section := range sections {
		data = appendSection(data, section())
	}
	return data, nil
}

func (h *hypervisor) CheckState(data []byte, cpus int) error {
	s, err := decodeState(data, cpus)
	switch {
	case err != nil:
		return err
	case s.counterHz != h.cpu.counterHz:
		return fault.New(fault.Incompatible,
			"the machine's CPU counts time at %d Hz, and this host's is fixed at %d Hz; %s",
			s.counterHz, h.cpu.counterHz, sameCPU)
	case s.gicCapabilities != h.cpu.gicCapabilities:
		return fault.New(fault.Incompatible, "the machine was saved with another kind of interrupt controller; %s",
			sameCPU)
	}
	lists := [][]register{s.counters}
	for _, c := range s.vcpus {
		lists = append(lists, c.registers)
	}
	for _, list := range lists {
		if len(list) == 0 || len(list) > len(h.cpu.resetValue) {
			return errDamagedState
		}
		for _, r := range list {
			if h.cpu.resetValue[r.id] == nil {
				return fault.New(fault.Incompatible,
					"the machine uses register %v, which this host's CPU or kernel lacks; %s", r.id, sameCPU)
			}
		}
	}
	return h.checkIdentity(s.identity)
}

func (h *hypervisor) Load(board hv.Board, data []byte) (hv.VM, error) {
	s, err := decodeState(data, board.CPUs)
	if err != nil {
		return nil, err
	}
	private := privateRegisters(s.gicCapabilities)
	return h.assemble(board, s.identity, func(b *space.Batch, v *vm) {
		v.writeGIC(b, 0, distributorRegisters, s.distributor)
		for i, c := range v.vcpus {
			saved := s.vcpus[i]
			for _, r := range h.cpu.changed(saved.registers) {
				r.set(b, c.fd)
			}
			setMPState.on(b, c.fd, b.Put(saved.power))
			setEvents.on(b, c.fd, b.Put(saved.events))
			v.writeGIC(b, i, private, saved.gic)
		}
	})
}

// setClocks makes guest time go on from a saved state. Timers compare against the counters, so
// they need no change, and KVM moves the counters of all vCPUs together.
func (v *vm) setClocks(data []byte) error {
	r, b := sectionReader{rest: data}, new(space.Batch)
	for _, counter := range r.registers() {
		counter.set(b, v.vcpus[0].fd)
	}
	if r.damaged {
		return errDamagedState
	}
	return v.host.Run(b)
}
