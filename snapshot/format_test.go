package snapshot

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
)

// This file builds version 1 from docs/snapshot-format.md alone. It must never need changing.

func u16(n int) []byte           { return binary.LittleEndian.AppendUint16(nil, uint16(n)) }
func u32(n int) []byte           { return binary.LittleEndian.AppendUint32(nil, uint32(n)) }
func str(s string) []byte        { return append(nums(len(s)), s...) }
func sha(b []byte) []byte        { sum := sha256.Sum256(b); return sum[:] }
func cat(parts ...[]byte) []byte { return slices.Concat(parts...) }

func nums(values ...int) (b []byte) {
	for _, v := range values {
		b = binary.AppendUvarint(b, uint64(v))
	}
	return b
}

var v1Encoder, _ = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))

func frame(b []byte) []byte { return v1Encoder.EncodeAll(b, nil) }

func v1Record(magic string, body []byte) []byte {
	f := frame(body)
	b := cat([]byte(magic), u32(1), u32(len(body)), u32(len(f)), f)
	return cat(b, sha(b))
}

func v1Export(body, data []byte) []byte {
	record := v1Record("kosa8exp", body)
	return cat(record, frame(cat(data, sha(cat(record, data)))))
}

var (
	v1Time    = time.Unix(1_700_000_000, 5)
	v1Created = binary.LittleEndian.AppendUint64(nil, 1_700_000_000_000_000_005)
	v1Blobs   = cat(nums(1), str("state"), str("registers"))

	pageA, pageB = bytes.Repeat([]byte("A"), 4096), bytes.Repeat([]byte("B"), 4096)
	pageC, hole  = cat([]byte("tail"), make([]byte, 4092)), make([]byte, 4096)

	v1Stream = cat(hole, pageA, pageB, pageB, pageB, hole, []byte("tail"))
	// The pack has pages 0 and 1, no chunk 1, and page 34.
	v1ManifestBody = cat(v1Created, nums(777, 1), bytes.Repeat([]byte{0xab}, 16), v1Blobs,
		nums(1), str("ram"), nums(len(v1Stream), 3), nums(1, 2, 0, 0), nums(0, 2, 0, 1*2+1), nums(1, 1, 0, 34*2))
	v1ExportBody = cat(v1Created, v1Blobs, nums(1), str("ram"), nums(len(v1Stream), 2), nums(1, 4), nums(1, 1))
	v1ExportData = cat(pageA, pageB, pageB, pageB, []byte("tail"))
)

func v1Pack() []byte {
	first, third := frame(cat(pageA, pageB)), frame(pageC)
	table := cat(u16(0b11), u32(len(first)), u16(0), u32(0), u16(0b100), u32(len(third)))
	return cat([]byte("kosa8pak"), u32(1), first, third, sha(pageA), sha(pageB), sha(pageC), table, u32(3), sha(table))
}

func wantVersion1(t *testing.T, s *Store) {
	t.Helper()
	wantStored(t, s, "Old", v1Stream)
	n := get(t, s, "Old")
	if string(n.Blob("state")) != "registers" || !n.Info().Created.Equal(v1Time) ||
		n.Info().Size != int64(len(v1ExportData)+9) {
		t.Errorf("got %q and %+v", n.Blob("state"), n.Info())
	}
}

func TestReadsVersion1Store(t *testing.T) {
	dir := t.TempDir()
	record := v1Record("kosa8man", v1ManifestBody)
	must(t, os.WriteFile(filepath.Join(dir, strings.Repeat("ab", 16)+".pack"), v1Pack(), 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "snapshot.+old.manifest"), record, 0o600))
	s := open(t, dir)
	wantVersion1(t, s)
	if info, _ := s.Stat(named("Old")); info.Stored != int64(777+len(record)) {
		t.Errorf("stored size is %d", info.Stored)
	}
	save(t, s, "new", v1Stream)
	onlyFile(t, dir, ".pack") // the hashes were understood, so every page was shared
}

func TestReadsVersion1Export(t *testing.T) {
	s := open(t, t.TempDir())
	_, err := s.Import(ctx, named("Old"), bytes.NewReader(v1Export(v1ExportBody, v1ExportData)), ImportOptions{})
	must(t, err)
	wantVersion1(t, s)
}
