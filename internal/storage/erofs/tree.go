package erofs

import (
	"bufio"
	"errors"
	"io"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The limits of a Tree. Names that were removed again still count.
const (
	MaxSize      = 64 << 30 // bytes of file system
	MaxEntries   = 1_000_000
	MaxNameBytes = 32 << 20 // all names together, without their directories
	MaxTarget    = 4095     // bytes in a symlink

	maxName       = 255
	maxXattrValue = 1<<16 - 1
	maxXattrBytes = 128 << 10
)

// ErrTooLarge reports that MaxSize was passed.
var ErrTooLarge = fault.New(fault.Exhausted, "over the size limit of %d GiB", MaxSize>>30)

// Spool is an empty scratch file.
type Spool interface {
	io.Writer
	io.ReaderAt
}

// Tree is a file system being built. After any error it can only be dropped.
type Tree struct {
	index
	spool   Spool
	buffer  *bufio.Writer
	spooled int64
}

// NewTree returns a tree that holds only Root, owned by root with mode 0755.
func NewTree(spool Spool) (*Tree, error) {
	// Hiding the spool's ReadFrom keeps small files in the buffer.
	t := &Tree{index: newIndex(), spool: spool, buffer: bufio.NewWriterSize(struct{ io.Writer }{spool}, 256<<10)}
	return t, t.SetDirAttr(Root, Attr{Perm: 0o755})
}

// Add makes a file in dir, in place of anything of that name. It reads attr.Size bytes from data.
func (t *Tree) Add(dir Node, name string, attr Attr, data io.Reader) (Node, error) {
	switch attr.Kind {
	case Regular:
	case Symlink:
		if attr.Size == 0 || attr.Size > MaxTarget {
			return 0, fault.New(fault.Invalid, "a symlink's target must have 1 to %d bytes", MaxTarget)
		}
	default:
		attr.Size = 0
	}
	n, err := t.replace(dir, name, attr.Kind)
	if err != nil {
		return 0, err
	}
	return n, t.record(n, attr, data)
}

// Link gives target's file another name, in place of anything of that name.
func (t *Tree) Link(dir Node, name string, target Node) (Node, error) {
	if t.Kind(target) == Directory {
		return 0, fault.New(fault.Invalid, "a hard link cannot lead to a folder")
	}
	n, err := t.replace(dir, name, t.Kind(target))
	if err != nil {
		return 0, err
	}
	t.at(n).file = t.at(target).file
	return n, nil
}

// SetDirAttr replaces the attributes of a directory, and keeps what is in it.
func (t *Tree) SetDirAttr(dir Node, attr Attr) error {
	if t.Kind(dir) != Directory {
		return fault.New(fault.Invalid, "not a folder")
	}
	attr.Kind, attr.Size = Directory, 0
	return t.record(dir, attr, nil)
}

// Readlink returns the target of a symlink.
func (t *Tree) Readlink(n Node) (string, error) {
	if err := t.buffer.Flush(); err != nil {
		return "", err
	}
	f, err := t.load(t.at(n).file)
	if err != nil {
		return "", err
	}
	target := make([]byte, min(f.size, MaxTarget))
	_, err = t.spool.ReadAt(target, f.dataAt())
	return string(target), err
}

func (t *Tree) replace(dir Node, name string, kind Kind) (Node, error) {
	switch {
	case t.Kind(dir) != Directory:
		return 0, fault.New(fault.Invalid, "its parent is not a folder")
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return 0, fault.New(fault.Invalid, "%.60q cannot name a file", name)
	case len(name) > maxName:
		return 0, fault.New(fault.Invalid, "a file name is over the limit of %d bytes", maxName)
	case t.count > MaxEntries:
		return 0, fault.New(fault.Exhausted, "over the limit of %d entries", MaxEntries)
	case t.nameBytes+len(name) > MaxNameBytes:
		return 0, fault.New(fault.Exhausted, "file names are over the limit of %d MiB in all", MaxNameBytes>>20)
	}
	if old, ok := t.Lookup(dir, name); ok {
		t.Remove(old)
	}
	return t.insert(dir, name, kind), nil
}

// record spools the inode, xattrs and contents of n.
func (t *Tree) record(n Node, attr Attr, data io.Reader) error {
	head, err := attr.encode()
	if err != nil {
		return err
	}
	if attr.Size < 0 || attr.Size > MaxSize-t.spooled-int64(len(head)) {
		return ErrTooLarge
	}
	t.at(n).record = t.spooled
	t.spooled += int64(len(head)) + attr.Size
	if _, err := t.buffer.Write(head); err != nil || attr.Size == 0 {
		return err
	}
	if _, err = io.CopyN(t.buffer, data, attr.Size); errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
