// Package acpi builds the tables of a hardware-reduced x86-64 machine. It holds no locks.
package acpi

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

var le = binary.LittleEndian

// Machine is what the tables describe.
type Machine struct {
	CPUs   int
	Virtio []Virtio

	SerialPort uint16
	SerialLine int

	GenerationID   uint32 // address of VMGenID's 16 bytes
	GenerationLine int

	// The guest writes to these ports to power off and to reset.
	SleepPort, ResetPort uint16
}

// Virtio places a virtio-mmio device.
type Virtio struct {
	Address uint32
	Line    int
}

// SleepEnable is the bit in a write to SleepPort that asks to power off.
const SleepEnable = 1 << 5

// Tables returns the root pointer and the tables after it, for loading at address.
func (m Machine) Tables(address uint64) []byte {
	const rootPointerSize = 36
	image := make([]byte, rootPointerSize)
	place := func(signature string, revision byte, body []byte) uint64 {
		image = append(image, make([]byte, -len(image)&7)...)
		at := address + uint64(len(image))
		image = append(image, table(signature, revision, body)...)
		return at
	}
	fixed := place("FACP", 6, m.fixed(place("DSDT", 2, m.definitions())))
	controllers := place("APIC", 5, m.controllers())
	root := place("XSDT", 1, le.AppendUint64(le.AppendUint64(nil, fixed), controllers))

	copy(image, "RSD PTR \x00KOSA8 \x02")
	le.PutUint32(image[20:], rootPointerSize)
	le.PutUint64(image[24:], root)
	image[8] = checksum(image[:20])
	image[32] = checksum(image[:rootPointerSize])
	return image
}

const headerSize = 36

func table(signature string, revision byte, body []byte) []byte {
	data := le.AppendUint32([]byte(signature), uint32(headerSize+len(body)))
	data = slices.Concat(data, []byte{revision, 0}, []byte("KOSA8 MICROVM \x01\x00\x00\x00KOS8\x01\x00\x00\x00"), body)
	data[9] = checksum(data)
	return data
}

func checksum(data []byte) (sum byte) {
	for _, b := range data {
		sum -= b
	}
	return sum
}

// fixed is the FADT's body (section 5.2.9). The offsets are the specification's.
func (m Machine) fixed(definitions uint64) []byte {
	const (
		noVGA, noRTC                              = 1 << 2, 1 << 5
		noButtons, resetRegister, reducedHardware = 1<<4 | 1<<5, 1 << 10, 1 << 20
	)
	data := make([]byte, 276)
	port := func(offset int, number uint16) {
		copy(data[offset:], []byte{1, 8, 0, 1}) // I/O space, 8 bits, byte access
		le.PutUint16(data[offset+4:], number)
	}
	le.PutUint16(data[109:], noVGA|noRTC)
	le.PutUint32(data[112:], noButtons|resetRegister|reducedHardware)
	port(116, m.ResetPort)
	data[128] = 1
	le.PutUint64(data[140:], definitions)
	port(244, m.SleepPort) // control
	port(256, m.SleepPort) // status
	return data[headerSize:]
}

// controllers is the MADT's body (section 5.2.12).
func (m Machine) controllers() []byte {
	data := le.AppendUint32(le.AppendUint32(nil, hv.LAPICAddress), 0)
	for id := range byte(m.CPUs) {
		data = append(data, 0, 8, id, id, 1, 0, 0, 0) // an enabled local APIC
	}
	return le.AppendUint32(le.AppendUint32(append(data, 1, 12, 0, 0), hv.IOAPICAddress), 0)
}

// definitions is the DSDT's body.
func (m Machine) definitions() []byte {
	const generationChanged, softOff = 0x80, 5
	onEvent := sized([]byte{opMethod}, []byte("_EVT\x01"), []byte{opNotify}, []byte("VGEN"), integer(generationChanged))
	devices := [][]byte{
		device("COM1", "PNP0501", resources(ports(m.SerialPort, 8), edgeInterrupt(m.SerialLine))),
		device("VGEN", "VMGENCTR", name("_CID", text("VM_Gen_Counter")),
			name("ADDR", list(integer(m.GenerationID), integer(0)))),
		device("GED_", "ACPI0013", resources(edgeInterrupt(m.GenerationLine)), onEvent),
	}
	for i, v := range m.Virtio {
		devices = append(devices, device(fmt.Sprintf("V%03d", i), "LNRO0005", name("_UID", integer(uint32(i))),
			resources(registers(v.Address, hv.VirtioSize), edgeInterrupt(v.Line))))
	}
	bus := sized([]byte{opScope}, []byte(`\_SB_`), slices.Concat(devices...))
	return slices.Concat(bus, name("_S5_", list(integer(softOff), integer(0))))
}
