package acpi

import "slices"

// These encode the little AML that our devices need (ACPI 6.5, chapter 20).

const (
	opName       = 0x08
	opString     = 0x0d
	opDWord      = 0x0c
	opScope      = 0x10
	opBuffer     = 0x11
	opPackage    = 0x12
	opMethod     = 0x14
	opExtended   = 0x5b
	opDevice     = 0x82
	opNotify     = 0x86
	resourceEnd  = 0x79
	resourceIO   = 0x47
	resourceMMIO = 0x86
	resourceIRQ  = 0x89
)

// sized prefixes a body with its PkgLength, always in the three-byte form.
func sized(op []byte, body ...[]byte) []byte {
	joined := slices.Concat(body...)
	n := len(joined) + 3
	return slices.Concat(op, []byte{2<<6 | byte(n&0xf), byte(n >> 4), byte(n >> 12)}, joined)
}

func integer(value uint32) []byte { return le.AppendUint32([]byte{opDWord}, value) }
func text(value string) []byte    { return slices.Concat([]byte{opString}, []byte(value), []byte{0}) }

func name(name string, value []byte) []byte {
	return slices.Concat([]byte{opName}, []byte(name), value)
}

func list(items ...[]byte) []byte {
	return sized([]byte{opPackage}, []byte{byte(len(items))}, slices.Concat(items...))
}

func device(path, hardwareID string, members ...[]byte) []byte {
	return sized([]byte{opExtended, opDevice}, []byte(path), name("_HID", text(hardwareID)), slices.Concat(members...))
}

func resources(items ...[]byte) []byte {
	body := append(slices.Concat(items...), resourceEnd, 0)
	return name("_CRS", sized([]byte{opBuffer}, integer(uint32(len(body))), body))
}

func ports(base uint16, count byte) []byte {
	return append(le.AppendUint16(le.AppendUint16([]byte{resourceIO, 1}, base), base), 1, count)
}

func registers(base, size uint32) []byte {
	return le.AppendUint32(le.AppendUint32([]byte{resourceMMIO, 9, 0, 1}, base), size)
}

func edgeInterrupt(line int) []byte {
	const consumer, edge = 1, 2
	return le.AppendUint32([]byte{resourceIRQ, 6, 0, consumer | edge, 1}, uint32(line))
}
