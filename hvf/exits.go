package hvf

import (
	"encoding/binary"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

var le = binary.LittleEndian

// syndrome is an ESR_EL2 (Arm Architecture Reference Manual, "Exception Syndrome Register").
type syndrome uint64

func (s syndrome) field(low, width int) uint16 { return uint16(s >> low & (1<<width - 1)) }
func (s syndrome) class() uint16               { return s.field(26, 6) }

// Classes of exception.
const (
	classWait             = 0x01
	classHypervisorCall   = 0x16
	classMonitorCall      = 0x17
	classSystemRegister   = 0x18
	classInstructionAbort = 0x20
	classDataAbort        = 0x24
)

// Bits of an abort's syndrome.
const (
	abortWrite       = 1 << 6
	abortTableWalk   = 1 << 7
	abortCacheOp     = 1 << 8
	abortWide        = 1 << 15
	abortSignExtends = 1 << 21
	abortDecoded     = 1 << 24
)

// handleExit completes the instruction that left the guest, or notes why that cannot be done.
func (c *vcpu) handleExit() (park bool) {
	switch c.last.reason {
	case exitCanceled: // perhaps by the kick of an earlier pause
	case exitTimer:
		c.raiseTimer()
	case exitUnknown:
		c.retryRun()
	case exitException:
		return c.handleException(c.last.syndrome, c.last.address)
	default:
		c.note(fault.New(fault.GuestFailed, "macOS stopped a vCPU with exit reason %d", c.last.reason))
	}
	return false
}

// A burst counts events since a moment.
type burst struct {
	since time.Time
	count int
}

// retryRun passes over a signal to the thread, such as Go's preemption. No signal comes as often as a real failure.
func (c *vcpu) retryRun() {
	const hopeless = 2000 // within a second
	if now := time.Now(); now.Sub(c.unknown.since) > time.Second {
		c.unknown = burst{since: now}
	}
	if c.unknown.count++; c.unknown.count > hopeless {
		c.note(fault.New(fault.GuestFailed, "macOS keeps stopping a vCPU with exit reason %d", exitUnknown))
	}
}

func (c *vcpu) handleException(s syndrome, address uint64) (park bool) {
	// A table walk may have to write to a table, even on behalf of an instruction fetch.
	if s.class() == classDataAbort || s.class() == classInstructionAbort && s&abortTableWalk != 0 {
		if offset, isRAM := c.vm.ram.offsetOf(address); isRAM {
			c.retryWrite(address, offset)
			return false
		}
	}
	switch s.class() {
	case classDataAbort:
		park = c.accessDevice(s, address)
	case classHypervisorCall:
		c.callFirmware()
		return false // the CPU has stepped past it already
	case classMonitorCall:
		c.callFirmware()
	case classSystemRegister:
		// Only debug and performance registers trap. They read as zero and ignore writes.
		if isRead := s&1 != 0; isRead {
			c.setOperand(s.field(5, 5), 0)
		}
	case classWait: // may end at any time
		if isForInterrupt := s&1 == 0; isForInterrupt {
			c.nap()
		}
	default:
		c.cannotHandle("an exception that has no handler", s, address)
	}
	if c.err == nil {
		c.skipInstruction()
	}
	return park
}

func (c *vcpu) cannotHandle(what string, s syndrome, address uint64) {
	c.note(fault.New(fault.GuestFailed, "the guest caused %s (syndrome %#x, address %#x, PC %#x)",
		what, uint64(s), address, c.read(getRegister, regPC)))
}

// repeatedFault counts faults in a row at one address of RAM.
type repeatedFault struct {
	address uint64
	count   int
}

// retryWrite lets the instruction run again on a page that is now writable.
func (c *vcpu) retryWrite(address uint64, offset int64) {
	const hopeless = 1000
	if c.repeated.address != address {
		c.repeated = repeatedFault{address: address}
	}
	if c.repeated.count++; c.repeated.count > hopeless {
		c.cannotHandle("a fault in RAM that does not go away", c.last.syndrome, address)
		return
	}
	c.note(c.vm.ram.allowWrites(address, offset))
}

func (c *vcpu) accessDevice(s syndrome, address uint64) (park bool) {
	if s&(abortCacheOp|abortTableWalk) == abortCacheOp {
		return false
	}
	if s&(abortDecoded|abortTableWalk) != abortDecoded {
		c.cannotHandle("an access outside RAM that is not a plain load or store", s, address)
		return false
	}
	var data [8]byte
	size, register := 1<<s.field(22, 2), s.field(16, 5)
	if s&abortWrite != 0 {
		le.PutUint64(data[:], c.operand(register))
		return c.err == nil && c.vm.bus.Write(address, data[:size])
	}
	c.vm.bus.Read(address, data[:size])
	value := le.Uint64(data[:])
	if unused := 64 - 8*size; s&abortSignExtends != 0 {
		value = uint64(int64(value<<unused) >> unused)
	}
	if s&abortWide == 0 {
		value = uint64(uint32(value))
	}
	c.setOperand(register, value)
	return false
}
