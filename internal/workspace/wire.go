package workspace

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A format starts with a magic text and a version, and consists of unsigned varints and of texts led by their length.
type format struct {
	magic, what string
	version     uint64 // the newest
}

var (
	baselineFormat = format{"kosa8 baseline\n", "the record of the copied folder", 2}
	changesFormat  = format{"kosa8 changes\n", "the list of changes", 1}
	wantedFormat   = format{"kosa8 wanted\n", "the list of wanted files", 1}
	surveyFormat   = format{"kosa8 survey\n", "the list of copied files", 1}
)

// Records start with one of these.
const (
	tagEnd = iota
	tagEntry
	tagFailure
	tagAbout
	tagDetailedEntry
)

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// encoder leaves errors to Flush, as a bufio.Writer keeps its first.
type encoder struct{ *bufio.Writer }

func newEncoder(w io.Writer, f format) encoder {
	e := encoder{bufio.NewWriterSize(w, bufferSize)}
	_, _ = e.WriteString(f.magic)
	e.numbers(f.version)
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
	what    string
	version uint64
	err     error
}

func newDecoder(r io.Reader, f format) *decoder {
	d := &decoder{Reader: bufio.NewReaderSize(r, bufferSize), what: f.what}
	if d.bytes(len(f.magic)) != f.magic {
		d.damaged("it is in another format")
	}
	if d.version = d.number(); d.err == nil && (d.version == 0 || d.version > f.version) {
		d.err = fault.New(fault.Incompatible,
			"%s has version %d, and this kosa8 reads up to version %d: upgrade kosa8", f.what, d.version, f.version)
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
	digits := make([]byte, 0, binary.MaxVarintLen64+1)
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

// path reads a text that must be a clean relative path.
func (d *decoder) path() string {
	path := d.text()
	if d.err == nil {
		d.err = checkPath(path)
	}
	return path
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
