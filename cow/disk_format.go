package cow

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"regexp"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// docs/disk-format.md describes these files.
const (
	diskFormatVersion = 1

	recordMagic = "kosa8dsk"
	mapMagic    = "kosa8map"

	recordSuffix = ".disk"
	draftSuffix  = ".new"
	mapSuffix    = ".map"
	dataSuffix   = ".data"
	tempSuffix   = ".tmp"

	diskPreambleSize = 8 + 4
	diskRecordSize   = diskPreambleSize + 2*8 + 4
	layerHeaderSize  = diskPreambleSize + 4*8 + 4
	mapEntrySize     = 8 + 2*chunkClusters/8 + 4

	maxRecordSize = 4096
	maxDiskChunks = maxDiskSize / chunkSize
	maxMapSize    = layerHeaderSize + (3*maxDiskChunks+spareMapEntries)*mapEntrySize
)

var (
	diskChecksumTable = crc32.MakeTable(crc32.Castagnoli)
	isLayerFile       = regexp.MustCompile(`^[0-9a-f]{16}\.(map|data)$`).MatchString
)

func layerFileName(id uint64, suffix string) string { return fmt.Sprintf("%016x%s", id, suffix) }

func damagedDiskFile(name, how string) error {
	return fault.New(fault.Corrupt, "the file %s %s; restore it from a backup or remove the disk", name, how)
}

// appendChecksummed appends fields, and the checksum of everything from b[start:] on.
func appendChecksummed(b []byte, start int, fields ...uint64) []byte {
	for _, field := range fields {
		b = binary.LittleEndian.AppendUint64(b, field)
	}
	return binary.LittleEndian.AppendUint32(b, crc32.Checksum(b[start:], diskChecksumTable))
}

// readChecksummed fills fields from the end of b, and reports whether the checksum after them is right.
func readChecksummed(b []byte, fields []uint64) bool {
	body, sum := b[:len(b)-4], b[len(b)-4:]
	for i := range fields {
		fields[i] = binary.LittleEndian.Uint64(body[len(body)-8*(len(fields)-i):])
	}
	return crc32.Checksum(body, diskChecksumTable) == binary.LittleEndian.Uint32(sum)
}

func encodeDiskHeader(magic string, fields ...uint64) []byte {
	return appendChecksummed(binary.LittleEndian.AppendUint32([]byte(magic), diskFormatVersion), 0, fields...)
}

func decodeDiskHeader(name string, data []byte, magic string, fields []uint64) error {
	if len(data) < diskPreambleSize {
		return damagedDiskFile(name, "is truncated")
	}
	size := diskPreambleSize + 8*len(fields) + 4
	switch version := binary.LittleEndian.Uint32(data[len(magic):]); {
	case string(data[:len(magic)]) != magic || version == 0:
		return damagedDiskFile(name, "is not in kosa8's disk format")
	case version > diskFormatVersion:
		return fault.New(fault.Incompatible,
			"the file %s has disk format version %d, and this kosa8 reads up to version %d; upgrade kosa8",
			name, version, diskFormatVersion)
	case len(data) < size:
		return damagedDiskFile(name, "is truncated")
	case !readChecksummed(data[:size], fields):
		return damagedDiskFile(name, "has a wrong checksum")
	}
	return nil
}

// A diskRecord is the stored form of a name.
type diskRecord struct {
	size int64
	head uint64 // 0 for a disk of zeros
}

func (r diskRecord) encode() []byte { return encodeDiskHeader(recordMagic, uint64(r.size), r.head) }

func decodeDiskRecord(name string, data []byte) (diskRecord, error) {
	var f [2]uint64
	if err := decodeDiskHeader(name, data, recordMagic, f[:]); err != nil {
		return diskRecord{}, err
	}
	if f[0] == 0 || f[0] > maxDiskSize || len(data) != diskRecordSize {
		return diskRecord{}, damagedDiskFile(name, "has an impossible size")
	}
	return diskRecord{int64(f[0]), f[1]}, nil
}

// A layerHeader starts a map file.
type layerHeader struct {
	id, parent, file uint64
	entries          int64 // how many are known to be complete; more may follow
}

func (h layerHeader) encode() []byte {
	return encodeDiskHeader(mapMagic, h.id, h.parent, h.file, uint64(h.entries))
}

func appendMapEntry(b []byte, chunk int64, m *chunkMap) []byte {
	var fields [1 + 2*len(m.data)]uint64
	fields[0] = uint64(chunk)
	copy(fields[1:], m.data[:])
	copy(fields[1+len(m.data):], m.zero[:])
	return appendChecksummed(b, len(b), fields[:]...)
}

func decodeMapEntry(b []byte) (chunk int64, m *chunkMap, ok bool) {
	m = new(chunkMap)
	var fields [1 + 2*len(m.data)]uint64
	ok = readChecksummed(b, fields[:])
	copy(m.data[:], fields[1:])
	copy(m.zero[:], fields[1+len(m.data):])
	return int64(fields[0]), m, ok && fields[0] < maxDiskChunks && m.data.and(m.zero).empty()
}

func decodeLayerMap(name string, data []byte) (layerHeader, map[int64]*chunkMap, error) {
	var f [4]uint64
	if err := decodeDiskHeader(name, data, mapMagic, f[:]); err != nil {
		return layerHeader{}, nil, err
	}
	data = data[layerHeaderSize:]
	if f[3] > uint64(len(data)/mapEntrySize) {
		return layerHeader{}, nil, damagedDiskFile(name, "is truncated")
	}
	header := layerHeader{f[0], f[1], f[2], int64(f[3])}
	chunks := map[int64]*chunkMap{}
	for i := int64(0); len(data) >= mapEntrySize; i, data = i+1, data[mapEntrySize:] {
		chunk, m, ok := decodeMapEntry(data[:mapEntrySize])
		if !ok && i < header.entries {
			return layerHeader{}, nil, damagedDiskFile(name, "has a damaged entry")
		} else if !ok {
			break // a crash interrupted this flush, so nobody was promised it
		}
		chunks[chunk] = m
	}
	return header, chunks, nil
}
