// Package decompress reads the formats that packages, kernels and modules come in. It holds no locks.
package decompress

import (
	"bufio"
	"bytes"
	"debug/pe"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
	"github.com/pierrec/lz4/v4"
)

// maxDictionary is what Linux compresses itself with, and twice that of xz -9.
const maxDictionary = 128 << 20

// NewReader recognises gzip, xz, zstd and legacy LZ4 by their first bytes, and passes anything else through.
func NewReader(r io.Reader) (io.ReadCloser, error) {
	in := bufio.NewReaderSize(r, 64<<10)
	magic, _ := in.Peek(6) // a failure shows again on the first read
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		return gzip.NewReader(in)
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		plain, err := xz.NewReader(in, maxDictionary)
		return io.NopCloser(plain), err
	case bytes.HasPrefix(magic, []byte("\x02\x21\x4c\x18")):
		return io.NopCloser(lz4.NewReader(in)), nil
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		plain, err := zstd.NewReader(in, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	}
	return io.NopCloser(in), nil
}

// Bytes is NewReader for data in memory that unpacks to at most limit bytes.
func Bytes(data []byte, limit int64) ([]byte, error) {
	r, err := NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	defer r.Close()
	plain, err := io.ReadAll(io.LimitReader(r, limit+1))
	if int64(len(plain)) > limit {
		return nil, fmt.Errorf("unpacks to more than %d bytes", limit)
	}
	return plain, err
}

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
