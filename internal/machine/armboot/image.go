// Package armboot prepares what an arm64 Linux kernel needs to start: its own unpacked Image and a
// device tree (Documentation/arch/arm64/booting.rst). It holds no locks.
package armboot

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/kosa8-vmm/kosa8/internal/base/decompress"
)

// Image is a kernel that is entered at its first byte.
type Image struct {
	Data   []byte
	Offset uint64 // where Data goes, past a multiple of 2 MiB
	Size   uint64 // the memory that it needs from there, which is more than Data
}

const (
	maxImageSize = 256 << 20

	headerSize  = 64
	offsetField = 0x08
	sizeField   = 0x10
	flagsField  = 0x18
	magicField  = 0x38
	imageMagic  = "ARM\x64"
	bigEndian   = 1
)

var le = binary.LittleEndian

// ParseImage reads an Image that is plain, compressed, or wrapped as an EFI zboot program or a UKI.
func ParseImage(file []byte) (Image, error) {
	data, err := decompress.Kernel(file, maxImageSize)
	if err != nil {
		return Image{}, fmt.Errorf("it cannot be unpacked: %w", err)
	}
	if len(data) < headerSize || string(data[magicField:][:len(imageMagic)]) != imageMagic {
		return Image{}, errors.New("it is not an arm64 Image, either plain or compressed with gzip, LZ4, xz or zstd")
	}
	image := Image{data, le.Uint64(data[offsetField:]), le.Uint64(data[sizeField:])}
	switch {
	case data[flagsField]&bigEndian != 0:
		return Image{}, errors.New("it is big-endian; use a little-endian kernel")
	case image.Size == 0:
		return Image{}, errors.New("it does not state its size; use Linux 5.0 or later")
	case image.Size > maxImageSize || image.Offset >= 2<<20 || image.Offset%4096 != 0:
		return Image{}, fmt.Errorf("it asks for %d bytes at offset %#x, where a kernel cannot go",
			image.Size, image.Offset)
	}
	image.Size = max(image.Size, uint64(len(data))) // a signature may follow the code
	return image, checkComplete(data)
}

// checkComplete catches a cut-off file, which would hang without a word. Only the section table
// of a kernel built for EFI says how long the file should be.
func checkComplete(data []byte) error {
	const (
		peField, peMagic                 = 0x3c, "PE\x00\x00"
		countField, optionalField, fixed = 6, 20, 24
		rawSizeField, rawField, entry    = 16, 20, 40
	)
	if string(data[:2]) != "MZ" {
		return nil
	}
	truncated, size := errors.New("the Image is truncated"), uint64(len(data))
	pe := uint64(le.Uint32(data[peField:]))
	if pe+fixed > size {
		return truncated
	}
	if string(data[pe:][:len(peMagic)]) != peMagic {
		return nil
	}
	table := pe + fixed + uint64(le.Uint16(data[pe+optionalField:]))
	for i := range uint64(le.Uint16(data[pe+countField:])) {
		at := table + i*entry
		if at+entry > size || uint64(le.Uint32(data[at+rawField:]))+uint64(le.Uint32(data[at+rawSizeField:])) > size {
			return truncated
		}
	}
	return nil
}
