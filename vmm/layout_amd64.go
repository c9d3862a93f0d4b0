package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/acpi"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// Guest physical addresses, ports and interrupt lines of the x86-64 machine.
const (
	gdtAddress        = 0x500
	zeroPageAddress   = 0x7000
	cmdlineAddress    = 0x8000
	pageTableAddress  = 0x10000
	lowRAMEnd         = 0x9fc00
	acpiAddress       = 0xe0000 // from here to kernelFloor is reserved
	mirrorBase        = 0xec000
	generationAddress = 0xee000
	kernelFloor       = 1 << 20
	holeStart         = 3 << 30
	virtioBase        = 0xd0000000
	holeEnd           = 4 << 30

	serialPort = 0x3f8
	serialBase = hv.PortBase + serialPort
	sleepPort  = 0x600
	resetPort  = 0x601
	parkPort   = 0x602 // a standalone program's halt: it prints a byte and waits for the next Resume

	serialLine      = 4
	generationLine  = 5
	firstVirtioLine = 6
)

// The TSC watchdog would wake an idle guest twice a second to check a clock that it does not use.
// Left to choose, a kernel without legacy hardware reboots through EFI and then the BIOS. With
// neither here it would run whatever lies at the reset vector, and a panic could go unnoticed.
const baseCmdline = "console=ttyS0 quiet panic=-1 reboot=acpi pci=off tsc=nowatchdog"

// mirrorRegion shows the devices' copies of their registers in place of the registers.
var mirrorRegion = hv.Region{Address: virtioBase, Offset: mirrorBase, Size: generationAddress - mirrorBase}

func mirrorAddress(index int) uint64 { return mirrorBase + uint64(index)*hv.VirtioSize }

func ramRegions(size int64) []hv.Region {
	if size <= holeStart {
		return []hv.Region{{Size: size}}
	}
	return []hv.Region{{Size: holeStart}, {Address: holeEnd, Offset: holeStart, Size: size - holeStart}}
}

func (b *board) platformWrite(address uint64, value byte) (park bool) {
	switch port := address - hv.PortBase; {
	case port == sleepPort && value&acpi.SleepEnable != 0:
		b.fail(hv.ErrPoweredOff)
	case port == resetPort:
		b.fail(hv.ErrReset)
	case port == parkPort && b.shape.Standalone:
		b.console(value)
	default:
		return false
	}
	return true
}

func (b *board) acpiTables() []byte {
	described := acpi.Machine{
		CPUs: b.shape.CPUs, SerialPort: serialPort, SerialLine: serialLine,
		GenerationID: generationAddress, GenerationLine: generationLine, SleepPort: sleepPort, ResetPort: resetPort,
	}
	for i := range b.virtio {
		described.Virtio = append(described.Virtio, acpi.Virtio{Address: uint32(virtioAddress(i)), Line: virtioLine(i)})
	}
	return described.Tables(acpiAddress)
}
