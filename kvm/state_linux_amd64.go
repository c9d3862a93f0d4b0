package kvm

import (
	"encoding/binary"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// A vCPU's fixed-size parts, in the order in which they are both read and written.
var (
	// Reading the run state takes a pending INIT or SIPI, which changes the rest, so it is first.
	// The special registers hold the APIC's mode, so they precede the APIC.
	beforeMSRs = [][2]request{
		{getMPState, setMPState}, {getRegs, setRegs}, {getSregs, setSregs},
		{getXSAVE, setXSAVE}, {getXCRs, setXCRs}, {getDebugRegs, setDebugRegs},
	}
	// An expiring timer first marks the APIC and then clears its deadline MSR. Read in the other
	// order, it may fire twice but is never lost. Setting registers drops a pending exception,
	// so events are last.
	afterMSRs = [][2]request{{getLAPIC, setLAPIC}, {getEvents, setEvents}}
	vcpuParts = slices.Concat(beforeMSRs, afterMSRs)
)

type vcpuState struct {
	parts    [][]byte // one for each of vcpuParts
	msrs     []msr    // those that differ from a new vCPU's, but for the deadline
	deadline uint64
}

type state struct {
	archVM
	tsc, clock uint64
	vcpus      []vcpuState
}

func (s *state) encode() ([]byte, error) {
	controller, err := binary.Append(nil, le, s.ioapic)
	data := appendSection(make([]byte, 0, (1+len(s.vcpus))*7<<10), s.cpuid.encode())
	data = appendSection(data, le.AppendUint32(le.AppendUint64(le.AppendUint64(nil, s.tsc), s.clock), s.tscKHz))
	data = appendSection(data, controller)
	for _, c := range s.vcpus {
		for _, part := range c.parts {
			data = appendSection(data, part)
		}
		data = appendSection(data, encodeMSRs(c.msrs))
		data = appendSection(data, le.AppendUint64(nil, c.deadline))
	}
	return data, err
}

func decodeState(data []byte, cpus int) (*state, error) {
	r, s := sectionReader{rest: data}, &state{vcpus: make([]vcpuState, cpus)}
	table, ok := decodeCPUID(r.next())
	clocks := r.exactly(20)
	s.cpuid, s.tsc, s.clock, s.tscKHz = table, le.Uint64(clocks), le.Uint64(clocks[8:]), le.Uint32(clocks[16:])
	if _, err := binary.Decode(r.exactly(binary.Size(s.ioapic)), le, &s.ioapic); err != nil || !ok {
		return nil, errDamagedState
	}
	for i := range s.vcpus {
		c := &s.vcpus[i]
		for _, part := range vcpuParts {
			c.parts = append(c.parts, r.exactly(part[0].size()))
		}
		// A state from a VM that had counters holds what Linux wrote to find them.
		c.msrs = slices.DeleteFunc(decodeMSRs(r.next()), func(m msr) bool { return isAMDCounter(m.index) })
		c.deadline = le.Uint64(r.exactly(8))
	}
	return s, r.finish()
}

// msrCall is a KVM_GET_MSRS or KVM_SET_MSRS. They stop at the first refusal without an error.
type msrCall struct {
	buffer space.Buffer
	result space.Result
}

func addMSRCall(b *space.Batch, r request, fd space.Arg, msrs ...msr) msrCall {
	buffer := b.Put(encodeMSRs(msrs))
	return msrCall{buffer, r.on(b, fd, buffer)}
}

func checkMSRCalls(b *space.Batch, calls []msrCall) error {
	for _, call := range calls {
		data := b.Bytes(call.buffer)
		if done := int(b.Value(call.result)); done < int(le.Uint32(data)) {
			return fault.New(fault.Incompatible, "KVM refused MSR %#x of the machine's CPU",
				decodeMSRs(data)[done].index)
		}
	}
	return nil
}

func (v *vm) Save() ([]byte, error) {
	v.irqMu.Lock()
	defer v.irqMu.Unlock()
	b := new(space.Batch)
	v.settleInterrupts(b)
	all := make([]msr, len(v.cpu.msrs))
	for i, index := range v.cpu.msrs {
		all[i].index = index
	}
	var calls []msrCall
	parts := make([][]space.Buffer, len(v.vcpus))
	for i, c := range v.vcpus {
		for n, part := range vcpuParts {
			if n == len(beforeMSRs) {
				calls = append(calls, addMSRCall(b, getMSRs, c.fd, all...))
			}
			parts[i] = append(parts[i], part[0].read(b, c.fd))
		}
	}
	// The two clocks are read back to back, as setClocks writes them, so they stay in step.
	tsc := addMSRCall(b, getMSRs, v.vcpus[0].fd, msr{index: msrTSC})
	clock := getClock.read(b, v.fd)
	if err := v.host.Run(b); err != nil {
		return nil, err
	}
	if err := checkMSRCalls(b, append(calls, tsc)); err != nil {
		return nil, err
	}

	s := state{archVM: v.arch, vcpus: make([]vcpuState, len(v.vcpus))}
	s.tsc, s.clock = decodeMSRs(b.Bytes(tsc.buffer))[0].value, le.Uint64(b.Bytes(clock))
	for i := range s.vcpus {
		c := &s.vcpus[i]
		for _, part := range parts[i] {
			c.parts = append(c.parts, b.Bytes(part))
		}
		for _, m := range decodeMSRs(b.Bytes(calls[i].buffer)) {
			if m.index == msrTSCDeadline {
				c.deadline = m.value
			} else if m.value != v.cpu.resetValue[m.index] {
				c.msrs = append(c.msrs, m)
			}
		}
	}
	return s.encode()
}

func (h *hypervisor) CheckState(data []byte, cpus int) error {
	s, err := decodeState(data, cpus)
	if err != nil {
		return err
	}
	if err := s.cpuid.checkRunsOn(h.cpu.cpuid); err != nil {
		return err
	}
	// kvmclock hides the rate from the guest's clocks, so a difference only skews the TSC deadline timer.
	difference := max(s.tscKHz, h.cpu.tscKHz) - min(s.tscKHz, h.cpu.tscKHz)
	if s.cpuid.lookup(1, 0)[ecx]&tscDeadline != 0 && !h.cpu.scalesTSC && difference > h.cpu.tscKHz/100 {
		return fault.New(fault.Incompatible,
			"the machine's CPU counts time at %d kHz, and this host's is fixed at %d kHz; %s",
			s.tscKHz, h.cpu.tscKHz, sameCPUOrBaseline)
	}
	for _, c := range s.vcpus {
		for _, m := range c.msrs {
			if _, known := h.cpu.resetValue[m.index]; !known {
				return fault.New(fault.Incompatible, "the machine uses MSR %#x, which this host's CPU or kernel lacks",
					m.index)
			}
		}
	}
	return nil
}

func (h *hypervisor) Load(board hv.Board, data []byte) (hv.VM, error) {
	s, err := decodeState(data, board.CPUs)
	if err != nil {
		return nil, err
	}
	var batch *space.Batch
	var calls []msrCall
	v, err := h.create(board, s.archVM, func(b *space.Batch, _ space.Result, vcpus []space.Result) {
		batch = b
		h.identify(b, s.archVM, vcpus)
		for i, fd := range vcpus {
			for n, part := range vcpuParts {
				buffer := b.Put(s.vcpus[i].parts[n])
				if part[1] == setXSAVE {
					s.cpuid.dropUnusedStates(b.Bytes(buffer))
				}
				if part[1] == setEvents {
					calls = append(calls, addMSRCall(b, setMSRs, fd, s.vcpus[i].msrs...))
					b.Bytes(buffer)[eventsFlags] |= eventsValidNMIPending
				}
				part[1].on(b, fd, buffer)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	if err := checkMSRCalls(batch, calls); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

// setClocks makes guest time go on from a saved state, and arms the timers to match.
func (v *vm) setClocks(data []byte) error {
	s, err := decodeState(data, len(v.vcpus))
	if err != nil {
		return err
	}
	b := new(space.Batch)
	// KVM takes a TSC within a second of the last one written as a wish to be in step with it.
	// The other vCPUs want just that. The first must not, so a far value goes before.
	calls := []msrCall{addMSRCall(b, setMSRs, v.vcpus[0].fd, msr{msrTSC, s.tsc + 1<<50})}
	for i, c := range v.vcpus {
		deadline := msr{msrTSCDeadline, s.vcpus[i].deadline}
		calls = append(calls, addMSRCall(b, setMSRs, c.fd, msr{msrTSC, s.tsc}, deadline))
	}
	setClock.write(b, v.fd, s.clock) // no flags: the time between is not made up for
	if err := v.host.Run(b); err != nil {
		return err
	}
	return checkMSRCalls(b, calls)
}
