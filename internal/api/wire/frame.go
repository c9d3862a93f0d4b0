package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// Kind is the first byte of a frame. Four bytes of big-endian length and the payload follow.
type Kind byte

// What a client sends.
const (
	KindRequest Kind = 'Q' // always first
	KindInput   Kind = 'I'
	KindEnd     Kind = 'Z' // of one input
	KindSignal  Kind = 'K'
	KindResize  Kind = 'W'
	KindReply   Kind = 'Y'
	KindCancel  Kind = 'S'
)

// What the daemon sends.
const (
	KindResult   Kind = 'R' // this or KindFailure is always last
	KindFailure  Kind = 'X'
	KindOutput   Kind = 'O'
	KindStderr   Kind = 'E'
	KindAck      Kind = 'A' // a big-endian count of input bytes consumed
	KindStarted  Kind = 'B'
	KindProgress Kind = 'P'
	KindPhase    Kind = 'H' // only if PhaseHeader asked for it
	KindEvent    Kind = 'V'
	KindCallback Kind = 'C'
	KindAbandon  Kind = 'N'
	KindLog      Kind = 'L'
)

const headerSize = 5

// Conn carries frames. One goroutine may receive while any number send.
type Conn struct {
	r       io.Reader
	limit   int64
	payload bytes.Buffer

	mu    sync.Mutex // held for a whole frame
	w     io.Writer
	ended error // no frame can follow the last one, or one that may have been cut short
}

// NewConn reads frames of up to limit bytes from r, and writes frames to w.
func NewConn(r io.Reader, w io.Writer, limit int64) *Conn { return &Conn{r: r, w: w, limit: limit} }

// Receive reads a frame, whose payload is valid until the next call.
func (c *Conn) Receive() (Kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.r, header[:]); err != nil {
		return 0, nil, err
	}
	size := int64(binary.BigEndian.Uint32(header[1:]))
	if size > c.limit {
		return 0, nil, TooLarge(c.limit)
	}
	// The buffer grows with the bytes that arrive, not with the size that was claimed.
	c.payload.Reset()
	if _, err := io.CopyN(&c.payload, c.r, size); errors.Is(err, io.EOF) {
		return 0, nil, io.ErrUnexpectedEOF
	} else if err != nil {
		return 0, nil, err
	}
	return Kind(header[0]), c.payload.Bytes(), nil
}

// Send writes a frame.
func (c *Conn) Send(kind Kind, payload []byte) error {
	frame := net.Buffers{binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(len(payload)))}
	if len(payload) > 0 {
		frame = append(frame, payload)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended != nil {
		return c.ended
	}
	_, err := frame.WriteTo(c.w)
	if c.ended = err; err == nil && (kind == KindResult || kind == KindFailure) {
		c.ended = net.ErrClosed
	}
	return err
}

// SendJSON writes a frame that holds a value.
func (c *Conn) SendJSON(kind Kind, value any) error {
	payload, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return c.Send(kind, payload)
}

// ChunkWriter is an io.Writer that is called with 1 to MaxChunk bytes at a time.
type ChunkWriter func(chunk []byte) error

func (send ChunkWriter) Write(p []byte) (n int, _ error) {
	for chunk := range slices.Chunk(p, MaxChunk) {
		if err := send(chunk); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// TooLarge is the error for a message past its limit.
func TooLarge(limit int64) error {
	return fault.New(fault.Exhausted, "the message is over the API's limit of %s; send large files with cp or write",
		units.FormatSize(limit))
}
