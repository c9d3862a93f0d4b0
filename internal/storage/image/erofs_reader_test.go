package image

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"path"
	"testing"
	"time"
)

// EROFSEntry is what stat, readlink, listxattr and read say about a path.
type EROFSEntry struct {
	Mode, UID, GID, Links uint32
	Major, Minor          uint32
	ModTime               time.Time
	Xattrs                map[string]string
	Inode                 uint64
	Contents              string // a symlink's target, or ContentSum of a regular file
}

// ContentSum is short data itself, and the hash of longer data.
func ContentSum(data []byte) string {
	if len(data) <= 64 {
		return string(data)
	}
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

const block = 4096

var le = binary.LittleEndian

type erofsReader struct {
	testing.TB
	device  io.ReaderAt
	entries map[string]EROFSEntry
}

// ReadEROFS returns every path, such as "/" and "/etc/passwd". It shares no code with the writer, and is as strict as
// Linux about the layout.
func ReadEROFS(t testing.TB, device io.ReaderAt) map[string]EROFSEntry {
	t.Helper()
	r := erofsReader{t, device, map[string]EROFSEntry{}}
	super := r.bytes(1024, 128)
	if le.Uint32(super) != 0xE0F5E1E2 || super[12] != 12 || le.Uint32(super[40:]) != 0 {
		t.Fatalf("unexpected superblock %x", super)
	}
	r.bytes(int64(le.Uint32(super[36:]))*block-1, 1)
	root := uint64(le.Uint16(super[14:]))
	r.visit("/", root, root)

	links := map[uint64]uint32{root: 1}
	for name, e := range r.entries {
		links[e.Inode]++
		if e.Mode>>12 == 4 && name != "/" {
			links[e.Inode]++
			links[r.entries[path.Dir(name)].Inode]++
		}
	}
	for name, e := range r.entries {
		if e.Links != links[e.Inode] {
			t.Fatalf("%s claims %d links and has %d", name, e.Links, links[e.Inode])
		}
	}
	return r.entries
}

func (r erofsReader) bytes(offset, size int64) []byte {
	data := make([]byte, size)
	if _, err := r.device.ReadAt(data, offset); err != nil && size > 0 {
		r.Fatalf("%d bytes at %d: %v", size, offset, err)
	}
	return data
}

func (r erofsReader) visit(name string, nid, parent uint64) {
	at := int64(nid) * 32
	inode := r.bytes(at, 64)
	e := EROFSEntry{
		Mode: uint32(
			le.Uint16(inode[4:]),
		),
		UID:     le.Uint32(inode[24:]),
		GID:     le.Uint32(inode[28:]),
		Links:   le.Uint32(inode[44:]),
		ModTime: time.Unix(int64(le.Uint64(inode[32:])), int64(le.Uint32(inode[40:]))),
		Inode:   nid,
	}
	at += 64
	if count := int64(le.Uint16(inode[2:])); count > 0 {
		e.Xattrs = xattrs(r.bytes(at+12, (count-1)*4))
		at += 8 + count*4
	}
	size, union := int64(le.Uint64(inode[8:])), le.Uint32(inode[16:])
	var data []byte
	switch format := le.Uint16(inode); format {
	case 1:
		data = r.bytes(int64(union)*block, size)
	case 5:
		whole := (size - 1) / block * block
		if at%block+size-whole > block {
			r.Fatalf("the tail of %s crosses a block", name)
		}
		data = append(r.bytes(int64(union)*block, whole), r.bytes(at, size-whole)...)
	default:
		r.Fatalf("%s has format %d", name, format)
	}
	switch e.Mode >> 12 {
	case 2, 6:
		e.Major, e.Minor = union>>8&0xfff, union&0xff|union>>12&0xfff00
	case 4:
		r.visitDir(name, data, nid, parent)
	case 8:
		e.Contents = ContentSum(data)
	case 10:
		e.Contents = string(data)
	}
	r.entries[name] = e
}

func (r erofsReader) visitDir(dir string, data []byte, nid, parent uint64) {
	dots := map[string]uint64{".": nid, "..": parent}
	previous := ""
	for ; len(data) > 0; data = data[min(block, len(data)):] {
		b := data[:min(block, len(data))]
		for at, namesAt := 0, int(le.Uint16(b[8:])); at < namesAt; at += 12 {
			raw := b[le.Uint16(b[at+8:]):]
			if at+12 < namesAt {
				raw = b[le.Uint16(b[at+8:]):le.Uint16(b[at+20:])]
			}
			raw, _, _ = bytes.Cut(raw, []byte{0})
			name, child := string(raw), le.Uint64(b[at:])
			if name <= previous {
				r.Fatalf("in %s, %q follows %q", dir, name, previous)
			}
			previous = name
			if dots[name] == child {
				delete(dots, name)
				continue
			}
			r.visit(path.Join(dir, name), child, nid)
			if kind := []uint32{0, 8, 4, 2, 6, 1, 12, 10}[b[at+10]]; kind != r.entries[path.Join(dir, name)].Mode>>12 {
				r.Fatalf("in %s, %q is listed with the wrong type", dir, name)
			}
		}
	}
	if len(dots) > 0 {
		r.Fatalf("%s lacks %v", dir, dots)
	}
}

func xattrs(data []byte) map[string]string {
	prefixes := map[byte]string{
		1: "user.",
		2: "system.posix_acl_access",
		3: "system.posix_acl_default",
		4: "trusted.",
		6: "security.",
	}
	found := map[string]string{}
	for len(data) > 0 {
		valueAt := 4 + int(data[0])
		end := valueAt + int(le.Uint16(data[2:]))
		found[prefixes[data[1]]+string(data[4:valueAt])] = string(data[valueAt:end])
		data = data[(end+3)/4*4:]
	}
	return found
}
