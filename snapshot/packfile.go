package snapshot

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"io"
	"math/bits"
	"os"
	"slices"
	"strings"
	"time"
)

const (
	packSuffix      = ".pack"
	tableEntrySize  = 6
	packTrailerSize = 4 + hashSize
)

// packID is a time and then random bytes, so that packs sort by age.
type packID [16]byte

func newPackID() (id packID) {
	binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixNano()))
	rand.Read(id[8:])
	return id
}

func (id packID) fileName() string { return hex.EncodeToString(id[:]) + packSuffix }

func parsePackName(file string) (id packID, ok bool) {
	b, _ := hex.DecodeString(strings.TrimSuffix(file, packSuffix))
	copy(id[:], b)
	return id, id.fileName() == file
}

// pageMask picks pages of a chunk. Chunk n holds page 16n+i of its pack if bit i is set.
type pageMask uint16

func (m pageMask) has(i uint32) bool { return m>>i&1 == 1 }
func (m pageMask) count() int        { return bits.OnesCount16(uint16(m)) }

// rank is the position of page i among the pages that are present.
func (m pageMask) rank(i uint32) int { return (m & (1<<i - 1)).count() }

type chunkEntry struct {
	offset      int64
	length      uint32
	pagesBefore uint32
	mask        pageMask
}

// packFile reads a pack. It is safe for concurrent use.
type packFile struct {
	file     io.ReaderAt
	closer   io.Closer
	chunks   []chunkEntry
	hashesAt int64
	pages    int
}

func openPackFile(path string) (*packFile, error) {
	f, err := os.Open(path)
	if os.IsNotExist(err) {
		return nil, corrupt("%s is missing", path)
	} else if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil {
		var p *packFile
		if p, err = parsePack(f, info.Size()); err == nil {
			p.closer = f
			return p, nil
		}
	}
	f.Close()
	return nil, err
}

func parsePack(file io.ReaderAt, size int64) (*packFile, error) {
	if err := readPreamble(io.NewSectionReader(file, 0, size), packMagic); err != nil {
		return nil, err
	}
	if size < preambleSize+packTrailerSize {
		return nil, errTruncated
	}
	p := &packFile{file: file, hashesAt: preambleSize}
	trailer, err := p.read(nil, size-packTrailerSize, packTrailerSize)
	if err != nil {
		return nil, err
	}
	count := int64(le.Uint32(trailer))
	tableAt := size - packTrailerSize - count*tableEntrySize
	if count > maxPackPages/chunkPages || tableAt < preambleSize {
		return nil, corrupt("a pack is truncated, or its table is damaged")
	}
	table, err := p.read(nil, tableAt, int(count*tableEntrySize))
	if err != nil {
		return nil, err
	}
	if sha256.Sum256(table) != pageHash(trailer[4:]) {
		return nil, corrupt("a pack is truncated, or its table is damaged")
	}
	p.chunks = make([]chunkEntry, count)
	for i := range p.chunks {
		entry := table[i*tableEntrySize:]
		mask, length := pageMask(le.Uint16(entry)), le.Uint32(entry[2:])
		c := chunkEntry{offset: p.hashesAt, pagesBefore: uint32(p.pages), mask: mask, length: length}
		if c.length > maxFrameSize {
			return nil, corrupt("a chunk claims %d bytes", c.length)
		}
		p.chunks[i] = c
		p.hashesAt += int64(c.length)
		p.pages += c.mask.count()
	}
	if p.hashesAt+int64(p.pages)*hashSize != tableAt {
		return nil, corrupt("a pack's length does not match its table")
	}
	return p, nil
}

// read reuses buf if it is large enough.
func (p *packFile) read(buf []byte, offset int64, length int) ([]byte, error) {
	buf = slices.Grow(buf[:0], length)[:length]
	if n, err := p.file.ReadAt(buf, offset); n < length {
		return nil, truncatedAtEOF(err)
	}
	return buf, nil
}

// chunkOf returns the chunk that holds a page, and the page's position in it.
func (p *packFile) chunkOf(page uint32) (c chunkEntry, rank int, ok bool) {
	if int(page/chunkPages) >= len(p.chunks) {
		return c, 0, false
	}
	c = p.chunks[page/chunkPages]
	return c, c.mask.rank(page % chunkPages), c.mask.has(page % chunkPages)
}

func (p *packFile) frame(buf []byte, c chunkEntry) ([]byte, error) {
	return p.read(buf, c.offset, int(c.length))
}

func (p *packFile) hashes(c chunkEntry) ([]byte, error) {
	return p.read(nil, p.hashesAt+int64(c.pagesBefore)*hashSize, c.mask.count()*hashSize)
}

// packWriter appends chunks to a draft of a pack.
type packWriter struct {
	*draft
	buffered, hashes, table []byte
}

func createPack(d *folder, id packID) (*packWriter, error) {
	f, err := d.create(id.fileName())
	if err != nil {
		return nil, err
	}
	return &packWriter{draft: f, buffered: preamble(packMagic)}, nil
}

func (w *packWriter) add(mask pageMask, frame, hashes []byte) error {
	w.table = le.AppendUint32(le.AppendUint16(w.table, uint16(mask)), uint32(len(frame)))
	w.hashes = append(w.hashes, hashes...)
	w.buffered = append(w.buffered, frame...)
	if len(w.buffered) < 4*chunkSize {
		return nil
	}
	full := w.buffered
	w.buffered = w.buffered[:0]
	return w.write(full)
}

// finish leaves the draft durable and ready to publish.
func (w *packWriter) finish() error {
	sum := sha256.Sum256(w.table)
	tail := append(le.AppendUint32(w.table, uint32(len(w.table)/tableEntrySize)), sum[:]...)
	for _, part := range [][]byte{w.buffered, w.hashes, tail} {
		if err := w.write(part); err != nil {
			return err
		}
	}
	return w.sync()
}
