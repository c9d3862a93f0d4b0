package agentproto

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// HeaderSize is the length of a frame's Kind and its 32-bit little-endian payload size.
	HeaderSize = 5
	// MaxChunk is the largest payload of a Data or Stderr frame.
	MaxChunk = 64 << 10
	// MaxMessage is the largest payload of any other frame. It has room for the longest command line that Linux takes.
	MaxMessage = 4 << 20

	readAhead = 512
)

// Chunk is a pooled buffer for stream bytes, with room in front for the frame's header.
type Chunk struct {
	// Len is how much of Space is in use.
	Len   int
	frame [HeaderSize + MaxChunk]byte
}

var chunks = sync.Pool{New: func() any { return new(Chunk) }}

// NewChunk returns a chunk, which the caller must Release.
func NewChunk() *Chunk { return chunks.Get().(*Chunk) }

// Release gives the chunk back.
func (c *Chunk) Release() { chunks.Put(c) }

// Space returns all the room that there is for the payload.
func (c *Chunk) Space() []byte { return c.frame[HeaderSize:] }

// Conn carries frames. One goroutine may receive while any number send; each frame is sent with one Write.
type Conn struct {
	in      *bufio.Reader
	payload []byte

	mu     sync.Mutex // guards the fields below
	out    io.Writer
	broken error // once a frame may have been cut short, no other can follow it
}

// NewConn frames the two directions of a stream. One that is not used may be nil.
func NewConn(r io.Reader, w io.Writer) *Conn {
	return &Conn{in: bufio.NewReaderSize(r, readAhead), out: w}
}

// Receive returns the next frame. The payload is valid until the next call. The error is io.EOF only between frames.
func (c *Conn) Receive() (Kind, []byte, error) {
	header, err := c.in.Peek(HeaderSize)
	if err != nil {
		if len(header) > 0 {
			err = unexpected(err)
		}
		return 0, nil, err
	}
	kind, size := Kind(header[0]), binary.LittleEndian.Uint32(header[1:])
	if size > MaxMessage || size > MaxChunk && (kind == Data || kind == Stderr) {
		return 0, nil, fmt.Errorf("a frame of %d bytes is too large", size)
	}
	_, _ = c.in.Discard(HeaderSize) // cannot fail after Peek
	if cap(c.payload) < int(size) {
		c.payload = make([]byte, max(int(size), min(2*cap(c.payload), MaxChunk)))
	}
	if _, err := io.ReadFull(c.in, c.payload[:size]); err != nil {
		return 0, nil, unexpected(err)
	}
	return kind, c.payload[:size], nil
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// Send sends a message, which may be nil. One that is too large is refused with fault.Invalid, and harms nothing.
func (c *Conn) Send(kind Kind, m Message) error {
	frame := Marshal(make([]byte, HeaderSize, 128), m)
	if len(frame)-HeaderSize > MaxMessage {
		return fault.New(fault.Invalid,
			"the arguments and environment take more than %d MiB; pass the data in a file", MaxMessage>>20)
	}
	return c.write(kind, frame)
}

// SendRequest opens a request.
func (c *Conn) SendRequest(op Op, session uint64, body Message) error {
	return c.Send(Request, &Header{Op: op, Session: session, Body: string(Marshal(nil, body))})
}

// SendChunk sends stream bytes. The caller keeps the chunk.
func (c *Conn) SendChunk(kind Kind, chunk *Chunk) error {
	return c.write(kind, chunk.frame[:HeaderSize+chunk.Len])
}

func (c *Conn) write(kind Kind, frame []byte) error {
	frame[0] = byte(kind)
	binary.LittleEndian.PutUint32(frame[1:], uint32(len(frame)-HeaderSize))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.broken == nil {
		_, c.broken = c.out.Write(frame)
	}
	return c.broken
}

// Writer returns a writer that sends frames of one kind.
func (c *Conn) Writer(kind Kind) io.Writer { return streamWriter{c, kind} }

type streamWriter struct {
	conn *Conn
	kind Kind
}

func (w streamWriter) Write(p []byte) (n int, err error) {
	chunk := NewChunk()
	defer chunk.Release()
	for n < len(p) {
		chunk.Len = copy(chunk.Space(), p[n:])
		if err := w.conn.SendChunk(w.kind, chunk); err != nil {
			return n, err
		}
		n += chunk.Len
	}
	return n, nil
}

// ErrCutShort means that the connection ended before the End frame. It is not io.ErrUnexpectedEOF, which some readers
// take for a short file.
var ErrCutShort = errors.New("the connection ended before the data did")

// Reader returns a reader of the Data frames up to End.
func (c *Conn) Reader() io.Reader { return &streamReader{conn: c} }

type streamReader struct {
	conn *Conn
	rest []byte
	err  error
}

func (r *streamReader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		switch kind, payload, err := r.conn.Receive(); {
		case err != nil:
			r.err = ErrCutShort
		case kind == End:
			r.err = io.EOF
		case kind == Data:
			r.rest = payload
		}
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}
