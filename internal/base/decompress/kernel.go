package decompress

import (
	"bytes"
	"debug/pe"
	"encoding/binary"
	"errors"
)

// Kernel takes Linux out of its wrappers: a unified kernel image (UKI), then a bzImage or an EFI zboot program, then
// the compression. Any of them may be absent.
func Kernel(file []byte, limit int64) ([]byte, error) {
	if program, err := pe.NewFile(bytes.NewReader(file)); err == nil {
		if linux := program.Section(".linux"); linux != nil {
			// The size in the file includes padding.
			if file, err = part(file, int64(linux.Offset), int64(linux.VirtualSize)); err != nil {
				return nil, err
			}
		}
	}
	payload, err := payloadOf(file)
	if err != nil {
		return nil, err
	}
	return Bytes(payload, limit)
}

// payloadOf strips a self-extracting wrapper, if there is one.
func payloadOf(file []byte) ([]byte, error) {
	word := func(at int) int64 { return int64(binary.LittleEndian.Uint32(file[at:])) }
	switch {
	case len(file) >= 16 && hasAt(file, 4, "zimg"): // drivers/firmware/efi/libstub/zboot-header.S
		return part(file, word(8), word(12))
	case len(file) >= 0x250 && hasAt(file, 0x202, "HdrS"): // Documentation/arch/x86/boot.rst
		start, size := (int64(file[0x1f1])+1)*512+word(0x248), word(0x24c)
		if !hasAt(file, start, "\x1f\x8b") {
			size -= 4 // the build appends the unpacked size, which only gzip counts as its own
		}
		return part(file, start, size)
	}
	return file, nil
}

func part(file []byte, start, size int64) ([]byte, error) {
	if size < 0 || start+size > int64(len(file)) {
		return nil, errors.New("the file is truncated")
	}
	return file[start : start+size], nil
}

func hasAt(data []byte, offset int64, magic string) bool {
	return offset <= int64(len(data)) && bytes.HasPrefix(data[offset:], []byte(magic))
}
