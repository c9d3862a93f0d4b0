package worker

import (
	"encoding/binary"
	"io"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// protocolVersion guards against a program that was replaced on disk while its caller ran.
const protocolVersion = 2

type op uint32

// Each comment gives the words, the data and the files, and then those of the reply.
const (
	opReply  op = iota // also a worker's greeting, with protocolVersion
	opFailed           // the length of the code; the code and the text

	opPrepare   // size, page size
	opCreate    // the length of the description; a description in JSON, and the state
	opResume    // ; the state for the clocks
	opPause     //
	opSave      // -> ; the state
	opInterrupt // line. It has no reply

	opGather     // extents -> ; the bytes
	opScatter    // extents; the bytes
	opDirty      // -> pages
	opZeros      // pages -> pages
	opStore      // pages; ; the file
	opRemap      // offset, length and source of each piece; ; the files
	opExpendable // 0 or 1
	opDiscard    // offset, length

	opRead    // address, length -> ; the bytes
	opWrite   // address; the bytes -> whether to park
	opStopped // as opFailed
)

// The source of a piece.
const (
	sourceKeep = iota
	sourceZeros
	sourceFirstFile
)

const (
	headerSize = 16
	maxWords   = 4 << 20 // twice the pages of the largest memory
	maxData    = 16 << 20
	maxFiles   = 32
	// Memory moves in parts of at most this many bytes and extents.
	partBytes   = 256 << 10
	partExtents = 4096
	maxAccess   = 8 // bytes in one access to the bus
)

var (
	le          = binary.LittleEndian
	errProtocol = fault.New(fault.GuestFailed, "the machine's worker process broke the protocol")
)

type message struct {
	op    op
	words []uint64
	data  []byte
	files []*os.File
}

// description is a VM to make. Without an Entry, it is loaded from a state.
type description struct {
	Board hv.Board
	Entry *hv.Entry
}

// appendHead encodes all but the data, which follows it, and the files, which go beside it.
func (m message) appendHead(to []byte) []byte {
	for _, field := range [...]int{int(m.op), len(m.files), len(m.words), len(m.data)} {
		to = le.AppendUint32(to, uint32(field))
	}
	for _, word := range m.words {
		to = le.AppendUint64(to, word)
	}
	return to
}

// readMessage puts the data in buffer if it fits. It leaves the files to its caller.
func readMessage(r io.Reader, buffer []byte) (m message, files int, err error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return m, 0, err
	}
	files, words, size := int(le.Uint32(header[4:])), int(le.Uint32(header[8:])), int(le.Uint32(header[12:]))
	if files > maxFiles || words > maxWords || size > maxData {
		return m, 0, errProtocol
	}
	encoded := make([]byte, 8*words)
	if _, err := io.ReadFull(r, encoded); err != nil {
		return m, 0, err
	}
	if size > len(buffer) { // so without a buffer, no data is nil
		buffer = make([]byte, size)
	}
	m = message{op: op(le.Uint32(header[:])), words: make([]uint64, words), data: buffer[:size]}
	for i := range m.words {
		m.words[i] = le.Uint64(encoded[8*i:])
	}
	_, err = io.ReadFull(r, m.data)
	return m, files, err
}

// word is 0 if the message is too short.
func (m message) word(index int) uint64 {
	if index < len(m.words) {
		return m.words[index]
	}
	return 0
}

// halves cuts the data where the first word says.
func (m message) halves() (first, second []byte) {
	at := min(m.word(0), uint64(len(m.data)))
	return m.data[:at], m.data[at:]
}

func joined(kind op, first, second []byte) message {
	return message{op: kind, words: []uint64{uint64(len(first))}, data: append(first, second...)}
}

func errorMessage(kind op, err error) message {
	return joined(kind, []byte(fault.CodeOf(err)), []byte(err.Error()))
}

func (m message) asError() error {
	code, text := m.halves()
	return fault.New(fault.Code(code), "%s", text)
}

func (m message) extents() (extents []filemem.Extent, total int64) {
	for w := m.words; len(w) >= 2; w = w[2:] {
		extents, total = append(extents, filemem.Extent{Offset: int64(w[0]), Length: int64(w[1])}), total+int64(w[1])
	}
	return extents, total
}

func (m message) closeFiles() {
	for _, file := range m.files {
		file.Close()
	}
}

func flag(set bool) []uint64 {
	if set {
		return []uint64{1}
	}
	return []uint64{0}
}
