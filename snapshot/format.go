package snapshot

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	formatVersion = 1

	manifestMagic   = "kosa8man"
	packMagic       = "kosa8pak"
	exportMagic     = "kosa8exp"
	differenceMagic = "kosa8dif"
	preambleSize    = 12 // magic and version

	pageSize   = 4096
	chunkPages = 16
	chunkSize  = chunkPages * pageSize
	hashSize   = sha256.Size

	maxPackPages  = 1 << 18
	maxFrameSize  = chunkSize + 1024
	maxBlobBytes  = 16 << 20
	maxBodySize   = 64 << 20
	maxNames      = 1024 // blobs, and streams, in a snapshot
	maxPacks      = 1 << 16
	maxRuns       = 1 << 22
	maxStreamSize = 1 << 50
	maxWorkers    = 4
)

type pageHash = [hashSize]byte

var le = binary.LittleEndian

func workers() int { return min(runtime.GOMAXPROCS(0), maxWorkers) }

var encoder = sync.OnceValue(func() *zstd.Encoder {
	e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(workers()),
		zstd.WithWindowSize(2*chunkSize)) // only a bad option could fail it
	return e
})

var decoder = sync.OnceValue(func() *zstd.Decoder {
	d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(workers()), zstd.WithDecodeAllCapLimit(true),
		zstd.WithDecoderMaxMemory(2*maxBodySize)) // likewise
	return d
})

// compress appends data to dst as one checksummed frame.
func compress(dst, data []byte) []byte { return encoder().EncodeAll(data, dst) }

// decodeSlack is spare room that lets the decoder copy whole words.
const decodeSlack = 64

// decompress reuses buf if it can, and never makes much more than size bytes, whatever the frame claims.
func decompress(buf, frame []byte, size int) ([]byte, error) {
	if cap(buf) < size+decodeSlack {
		buf = make([]byte, 0, size+decodeSlack)
	}
	data, err := decoder().DecodeAll(frame, buf[:0])
	if err != nil {
		return nil, corrupt("%w", err)
	}
	if len(data) != size {
		return nil, corrupt("a frame holds %d bytes instead of %d", len(data), size)
	}
	return data, nil
}

func corrupt(format string, args ...any) error {
	return fault.New(fault.Corrupt, "snapshot data is corrupt: "+format, args...)
}

func oversized(format string, args ...any) error {
	return fault.New(fault.Exhausted, "snapshot is too large: "+format, args...)
}

var errTruncated = fault.New(fault.Corrupt, "snapshot data is truncated: copy or create it again")

func truncatedAtEOF(err error) error {
	atEOF := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	if atEOF && fault.CodeOf(err) == fault.Internal { // a reader that named its own cause keeps it
		return errTruncated
	}
	return err
}

func preamble(magic string) []byte { return le.AppendUint32([]byte(magic), formatVersion) }

func readPreamble(r io.Reader, magic string) error {
	var b [preambleSize]byte
	n, err := io.ReadFull(r, b[:])
	if n = min(n, len(magic)); string(b[:n]) != magic[:n] {
		switch magic {
		case exportMagic:
			return fault.New(fault.Invalid, "this is not an exported kosa8 snapshot")
		case differenceMagic:
			return fault.New(fault.Invalid, "this is not a difference of kosa8 snapshots")
		}
		return corrupt("the file does not start with %q", magic)
	}
	if err != nil {
		return truncatedAtEOF(err)
	}
	switch version := le.Uint32(b[len(magic):]); {
	case version > formatVersion:
		return fault.New(fault.Incompatible,
			"snapshot format version %d is newer than version %d, which this kosa8 reads: upgrade kosa8",
			version, formatVersion)
	case version == 0:
		return corrupt("format version 0")
	}
	return nil
}

// sealRecord frames a body with its version, lengths and checksum.
func sealRecord(magic string, body []byte) ([]byte, error) {
	frame := compress(nil, body)
	if max(len(body), len(frame)) > maxBodySize {
		return nil, oversized("its description is over %d MiB", maxBodySize>>20)
	}
	record := le.AppendUint32(preamble(magic), uint32(len(body)))
	record = append(le.AppendUint32(record, uint32(len(frame))), frame...)
	sum := sha256.Sum256(record)
	return append(record, sum[:]...), nil
}

// readRecord returns the body of the next record in r, and reads nothing beyond it.
func readRecord(r io.Reader, magic string) ([]byte, error) {
	var record bytes.Buffer // grows with what arrives, not with what is announced
	if err := readPreamble(io.TeeReader(r, &record), magic); err != nil {
		return nil, err
	}
	const lengthsSize = 8
	if _, err := io.CopyN(&record, r, lengthsSize); err != nil {
		return nil, truncatedAtEOF(err)
	}
	lengths := record.Bytes()[preambleSize:]
	bodySize, frameSize := le.Uint32(lengths), le.Uint32(lengths[4:])
	if max(bodySize, frameSize) > maxBodySize {
		if magic != manifestMagic {
			return nil, oversized("its description claims over %d MiB", maxBodySize>>20)
		}
		return nil, corrupt("impossible manifest length")
	}
	if _, err := io.CopyN(&record, r, int64(frameSize)+hashSize); err != nil {
		return nil, truncatedAtEOF(err)
	}
	covered := record.Bytes()[:record.Len()-hashSize]
	if sha256.Sum256(covered) != pageHash(record.Bytes()[len(covered):]) {
		return nil, corrupt("its description fails its checksum")
	}
	return decompress(nil, covered[preambleSize+lengthsSize:], int(bodySize))
}
