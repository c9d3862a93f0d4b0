// Package erofs writes uncompressed EROFS file systems, which Linux mounts read-only.
//
// A Tree collects names in memory, at about 50 bytes each, and everything else in a spool file. WriteTo
// then streams out what is still reachable. Equal trees give equal bytes, however they were built.
// A Tree is used by one goroutine at a time, and the package holds no locks.
package erofs

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// BlockSize is the file system's block size.
const BlockSize = 4096

// These and the offsets below follow fs/erofs/erofs_fs.h in Linux.
const (
	magic            = 0xE0F5E1E2
	blockBits        = 12
	superblockOffset = 1024
	slotSize         = 32 // an inode's number is its offset in slots
	inodeSize        = 64 // erofs_inode_extended
	direntSize       = 12
	xattrHeaderSize  = 12
	formatExtended   = 1
	formatInlineTail = 2 << 1
)

// Kind is a type of file, numbered as in a directory entry.
type Kind uint8

// The kinds of file.
const (
	Regular     Kind = 1
	Directory   Kind = 2
	CharDevice  Kind = 3
	BlockDevice Kind = 4
	FIFO        Kind = 5
	Symlink     Kind = 7
)

var modeOfKind = map[Kind]uint16{
	Regular: 0o100000, Directory: 0o040000, Symlink: 0o120000,
	CharDevice: 0o020000, BlockDevice: 0o060000, FIFO: 0o010000,
}

// Attr describes a file.
type Attr struct {
	Kind         Kind
	Perm         uint16 // with the setuid, setgid and sticky bits
	UID, GID     uint32
	ModTime      time.Time
	Size         int64  // of a regular file's contents or a symlink's target
	Major, Minor uint32 // of a device
	// Xattrs outside the namespaces that Linux has (user, trusted, security and the ACLs) are left out.
	Xattrs map[string]string
}

var le = binary.LittleEndian

// inode is an erofs_inode_extended.
type inode [inodeSize]byte

func (i *inode) size() int64 { return int64(le.Uint64(i[8:])) }

func (i *inode) xattrSize() int64 {
	count := int64(le.Uint16(i[2:]))
	if count == 0 {
		return 0
	}
	return xattrHeaderSize + (count-1)*4
}

// encode returns the inode and its xattrs, lacking the fields that depend on the whole tree.
func (a Attr) encode() ([]byte, error) {
	mode, ok := modeOfKind[a.Kind]
	if !ok {
		return nil, fault.New(fault.Invalid, "unknown kind of file %d", a.Kind)
	}
	xattrs, err := encodeXattrs(a.Xattrs)
	if err != nil {
		return nil, err
	}
	var i inode
	le.PutUint16(i[0:], formatExtended)
	if len(xattrs) > 0 {
		le.PutUint16(i[2:], uint16((len(xattrs)-xattrHeaderSize)/4+1))
	}
	le.PutUint16(i[4:], mode|a.Perm&0o7777)
	le.PutUint64(i[8:], uint64(a.Size))
	if a.Kind == CharDevice || a.Kind == BlockDevice {
		if a.Major >= 1<<12 || a.Minor >= 1<<20 {
			return nil, fault.New(fault.Invalid, "Linux has no device number %d:%d", a.Major, a.Minor)
		}
		le.PutUint32(i[16:], a.Minor&0xff|a.Major<<8|a.Minor&^0xff<<12)
	}
	le.PutUint32(i[24:], a.UID)
	le.PutUint32(i[28:], a.GID)
	if !a.ModTime.IsZero() {
		le.PutUint64(i[32:], uint64(a.ModTime.Unix()))
		le.PutUint32(i[40:], uint32(a.ModTime.Nanosecond()))
	}
	return append(i[:], xattrs...), nil
}

func encodeXattrs(xattrs map[string]string) ([]byte, error) {
	var out []byte
	for _, name := range slices.Sorted(maps.Keys(xattrs)) {
		index, suffix := splitXattrName(name)
		if index == 0 {
			continue
		}
		value := xattrs[name]
		if len(name) > maxName || strings.ContainsRune(name, 0) || len(value) > maxXattrValue {
			return nil, fault.New(fault.Invalid,
				"extended attribute %.60q needs a name of at most %d bytes and a value of at most %d",
				name, maxName, maxXattrValue)
		}
		if out == nil {
			out = make([]byte, xattrHeaderSize)
		}
		out = le.AppendUint16(append(out, byte(len(suffix)), index), uint16(len(value)))
		out = append(append(out, suffix...), value...)
		out = append(out, make([]byte, -len(out)&3)...)
		if len(out) > maxXattrBytes {
			return nil, fault.New(fault.Exhausted,
				"extended attributes are over the limit of %d KiB a file", maxXattrBytes>>10)
		}
	}
	return out, nil
}

// splitXattrName returns the number that stands for the name's namespace, or 0, and the rest of the name.
func splitXattrName(name string) (index byte, suffix string) {
	switch name {
	case "system.posix_acl_access":
		return 2, ""
	case "system.posix_acl_default":
		return 3, ""
	}
	namespace, suffix, _ := strings.Cut(name, ".")
	if suffix == "" {
		return 0, ""
	}
	return map[string]byte{"user": 1, "trusted": 4, "security": 6}[namespace], suffix
}

// firstBlock returns block 0, which holds only the superblock. Inodes are numbered from the start of the device.
func firstBlock(root uint16, inodes int, blocks int64) []byte {
	block := make([]byte, BlockSize)
	super := block[superblockOffset:]
	le.PutUint32(super[0:], magic)
	super[12] = blockBits
	le.PutUint16(super[14:], root)
	le.PutUint64(super[16:], uint64(inodes))
	le.PutUint32(super[36:], uint32(blocks))
	return block
}

type dirent struct {
	name []byte
	nid  uint32
	kind Kind
}

// appendDirBlock appends one directory block, without padding: the entries, then their names.
func appendDirBlock(out []byte, entries []dirent) []byte {
	nameOffset := len(entries) * direntSize
	for _, e := range entries {
		out = le.AppendUint64(out, uint64(e.nid))
		out = append(le.AppendUint16(out, uint16(nameOffset)), byte(e.kind), 0)
		nameOffset += len(e.name)
	}
	for _, e := range entries {
		out = append(out, e.name...)
	}
	return out
}
