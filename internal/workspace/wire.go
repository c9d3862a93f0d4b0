package workspace

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The baseline's index and the change stream both start with a magic text and
// a version, and consist of unsigned varints and of texts led by their length.
const formatVersion = 1

// Records start with one of these.
const (
	tagEnd = iota
	tagEntry
	tagFailure
)

// encoder leaves errors to Flush, as a bufio.Writer keeps its first.
type encoder struct{ *bufio.Writer }

func newEncoder(w io.Writer, magic string) encoder {
	e := encoder{bufio.NewWriterSize(w, bufferSize)}
	_, _ = e.WriteString(magic)
	e.numbers(formatVersion)
	return e
}

func (e encoder) numbers(values ...uint64) {
	for _, n := range values {
		_, _ = e.Write(binary.AppendUvarint(e.AvailableBuffer(), n))
	}
}

func (e encoder) text(s string) {
	e.numbers(uint64(len(s)))
	_, _ = e.WriteString(s)
}

// decoder returns zeros after its first error.
type decoder struct {
	*bufio.Reader
	what string
	err  error
}

func newDecoder(r io.Reader, magic, what string) *decoder {
	d := &decoder{Reader: bufio.NewReaderSize(r, bufferSize), what: what}
	if d.bytes(len(magic)) != magic {
		d.damaged("it is in another format")
	}
	if version := d.number(); d.err == nil && version != formatVersion {
		d.err = fault.New(fault.Incompatible,
			"%s has version %d, and this kosa8 reads version %d: upgrade kosa8", what, version, formatVersion)
	}
	return d
}

func (d *decoder) damaged(why string) {
	d.fail(fault.New(fault.Corrupt, "%s is damaged: %s", d.what, why))
}

func (d *decoder) fail(err error) {
	if d.err != nil {
		return
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fault.New(fault.Corrupt, "%s ended early", d.what)
	}
	d.err = err
}

func (d *decoder) number() uint64 {
	var digits []byte
	for d.err == nil {
		digit, err := d.ReadByte()
		d.fail(err)
		digits = append(digits, digit)
		if n, length := binary.Uvarint(digits); length > 0 {
			return n
		} else if length < 0 {
			d.damaged("a number is too long")
		}
	}
	return 0
}

func (d *decoder) size() int64 { return int64(min(d.number(), math.MaxInt64)) }

func (d *decoder) text() string {
	length := d.number()
	if length > maxPathLength {
		d.damaged("a name is too long")
	}
	return d.bytes(int(length))
}

func (d *decoder) bytes(length int) string {
	if d.err != nil {
		return ""
	}
	b := make([]byte, length)
	_, err := io.ReadFull(d, b)
	d.fail(err)
	return string(b)
}
