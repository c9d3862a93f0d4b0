package hvf

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// Saved state is a header, a vcpuState for each vCPU, and the GIC's image. These lists are part
// of that format, whose version is that of the machine state around it.
var (
	identityRegisters = [...]uint16{
		0xc000,               // MIDR
		0xc020, sysFeatures1, // PFR
		sysDebugFeature, 0xc029, // DFR
		0xc030, 0xc031, // ISAR
		0xc038, 0xc039, 0xc03a, // MMFR
	}
	systemRegisters = [...]uint16{
		sysControl, 0xc082, 0xc100, 0xc101, 0xc102, // CPACR, TTBR0, TTBR1, TCR
		0xc510, 0xc518, 0xd000, // MAIR, AMAIR, CSSELR
		0xc200, 0xc201, 0xc208, 0xe208, // SPSR, ELR, SP_EL0, SP_EL1
		0xc288, 0xc289, 0xc290, 0xc300, 0xc3a0, 0xc600, // AFSR0, AFSR1, ESR, FAR, PAR, VBAR
		0xc108, 0xc109, 0xc10a, 0xc10b, 0xc110, 0xc111, 0xc112, 0xc113, 0xc118, 0xc119, // pointer authentication keys
		0xc681, 0xc684, 0xde82, 0xde83, // CONTEXTIDR, TPIDR_EL1, TPIDR_EL0, TPIDRRO_EL0
		0xc708, 0xdf1a, sysTimerControl, // CNTKCTL, and the timer's deadline before what arms it
		0x8010, 0x8012, // MDCCINT, MDSCR
	}
	// Some Macs or releases refuse these: ACTLR, the physical timer, SCXTNUM_EL1 and SCXTNUM_EL0.
	optionalRegisters = [...]uint16{0xc081, 0xdf12, 0xdf11, 0xc687, 0xde87}
	// The GIC's image leaves its CPU interface out. In the order of writing:
	// SRE, CTLR, PMR, BPR0, BPR1, AP0R0, AP1R0, IGRPEN0, IGRPEN1.
	interfaceRegisters = [...]uint16{0xc665, 0xc664, 0xc230, 0xc643, 0xc663, 0xc644, 0xc648, 0xc666, 0xc667}
)

// cpuIdentity is what a guest relies on, and cannot change.
type cpuIdentity struct {
	Registers [len(identityRegisters)]uint64
	Timebase  uint64 // the counter's rate, as a fraction
}

// debugRegisters lists the breakpoints and watchpoints that this CPU has.
func (i cpuIdentity) debugRegisters() (list []uint16) {
	const debugFeatureIndex = 3
	features := i.Registers[debugFeatureIndex]
	for _, kind := range []struct{ first, shift uint16 }{{sysBreakpoint, 12}, {sysWatchpoint, 20}} {
		for n := range uint16(features>>kind.shift&15) + 1 {
			list = append(list, kind.first+8*n, kind.first+8*n+1)
		}
	}
	return list
}

type header struct {
	Counter uint64
	CPU     cpuIdentity
	MacOS   [16]byte
	GICSize uint32
}

type vcpuState struct {
	On          bool
	General     [generalCount]uint64
	Vectors     [vectorCount]vector
	System      [len(systemRegisters)]uint64
	HasOptional [len(optionalRegisters)]bool
	Optional    [len(optionalRegisters)]uint64
	Debug       [64]uint64
	Interface   [len(interfaceRegisters)]uint64
}

type state struct {
	header
	vcpus []vcpuState
	gic   []byte
}

var errDamagedState = fault.New(fault.Corrupt, "the saved vCPU state is damaged")

func decodeHeader(data []byte) (h header, rest []byte, err error) {
	n, err := binary.Decode(data, le, &h)
	if err != nil {
		return h, nil, errDamagedState
	}
	return h, data[n:], nil
}

func decodeState(data []byte, cpus int) (*state, error) {
	h, rest, err := decodeHeader(data)
	if err != nil {
		return nil, err
	}
	s := &state{header: h, vcpus: make([]vcpuState, cpus)}
	n, err := binary.Decode(rest, le, s.vcpus)
	if s.gic = rest[n:]; err != nil || len(s.gic) == 0 || len(s.gic) != int(h.GICSize) {
		return nil, errDamagedState
	}
	return s, nil
}

func (h *hypervisor) macOS() (version [16]byte) {
	copy(version[:], h.version)
	return version
}

func (v *vm) Save() ([]byte, error) {
	vcpus := make([]vcpuState, len(v.vcpus))
	if err := v.onEach(func(c *vcpu) { c.save(&vcpus[c.index]) }); err != nil {
		return nil, err
	}
	counter := v.counter()
	gic, err := v.saveGIC()
	if err != nil {
		return nil, err
	}
	data, err := binary.Append(nil, le, header{counter, v.cpu, v.macOS(), uint32(len(gic))})
	if err != nil {
		return nil, err
	}
	data, err = binary.Append(data, le, vcpus)
	return append(data, gic...), err
}

func (c *vcpu) save(s *vcpuState) {
	s.On = c.settlePower()
	for n := range s.General {
		s.General[n] = c.read(getRegister, uint16(n))
	}
	for n := range s.Vectors {
		s.Vectors[n] = c.readVector(n)
	}
	for i, id := range systemRegisters {
		s.System[i] = c.read(getSystemRegister, id)
	}
	for i, id := range optionalRegisters {
		value, err := c.vm.get(getSystemRegister, c.id, uintptr(id))
		if !errors.Is(err, statusBadArgument) && !errors.Is(err, statusUnsupported) {
			s.Optional[i], s.HasOptional[i] = value, true
			c.note(err)
		}
	}
	for i, id := range c.vm.cpu.debugRegisters() {
		s.Debug[i] = c.read(getSystemRegister, id)
	}
	for i, id := range interfaceRegisters {
		s.Interface[i] = c.read(getInterfaceRegister, id)
	}
}

func (c *vcpu) load(s *vcpuState) {
	if s.On {
		c.setPower(powerOn)
	}
	for n, value := range s.General {
		c.write(setRegister, uint16(n), value)
	}
	for n, value := range s.Vectors {
		c.writeVector(n, value)
	}
	for i, id := range systemRegisters {
		c.write(setSystemRegister, id, s.System[i])
	}
	for i, id := range optionalRegisters {
		if s.HasOptional[i] {
			c.write(setSystemRegister, id, s.Optional[i])
		}
	}
	for i, id := range c.vm.cpu.debugRegisters() {
		c.write(setSystemRegister, id, s.Debug[i])
	}
	for i, id := range interfaceRegisters {
		c.write(setInterfaceRegister, id, s.Interface[i])
	}
}

// Load writes the GIC's image when all vCPUs exist, and before their CPU interfaces.
func (h *hypervisor) Load(board hv.Board, data []byte) (hv.VM, error) {
	s, err := decodeState(data, board.CPUs)
	if err != nil {
		return nil, err
	}
	return h.create(board, func(v *vm) error {
		err := v.writeGICState(s.gic)
		if err == nil {
			err = v.onEach(func(c *vcpu) { c.load(&s.vcpus[c.index]) })
		}
		if err != nil && fault.CodeOf(err) != fault.Exhausted {
			return fault.New(fault.Incompatible,
				"macOS %s refuses the saved machine (%w); restore it on the release that saved it", h.version, err)
		}
		return err
	})
}

// SkipTime serves only free page reporting, which no machine has here.
func (*hypervisor) SkipTime([]byte, int, time.Duration) ([]byte, error) {
	return nil, errors.ErrUnsupported
}

func (h *hypervisor) CheckState(data []byte, cpus int) error {
	s, err := decodeState(data, cpus)
	switch {
	case err != nil:
		return err
	case s.CPU != h.cpu:
		return fault.New(fault.Incompatible,
			"the machine was saved on a CPU with other features; restore it on a Mac with the same chip")
	case s.MacOS == h.macOS():
		return nil
	}
	// The GIC's image is opaque, so only the framework can say whether another release's will do.
	h.trialMu.Lock()
	defer h.trialMu.Unlock()
	trial, err := h.Load(hv.Board{CPUs: cpus}, data)
	if err == nil {
		trial.Close()
	}
	return err
}
