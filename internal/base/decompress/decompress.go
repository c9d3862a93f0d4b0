// Package decompress reads the formats that packages, kernels and modules come in. It holds no locks.
package decompress

import (
	"bufio"
	"bytes"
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
