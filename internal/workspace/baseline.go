package workspace

import (
	"bufio"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A baseline is two files, so that keeping one costs a sequential write and no
// hashing: the contents of every file and link end to end, and an index.
const (
	baselineMagic    = "kosa8 baseline\n"
	baselineIndex    = "index"
	baselineContents = "contents"
)

// stamp is what stat says of a file. While it stays the same, so does the file.
type stamp struct{ mode, size, inode, modified, changed uint64 }

func stampOf(path string) (stamp, error) {
	var s unix.Stat_t
	if err := unix.Lstat(path, &s); err != nil {
		return stamp{}, &fs.PathError{Op: "lstat", Path: path, Err: err}
	}
	mode := widen(s.Mode) & (unix.S_IFMT | 0o777)
	if mode&unix.S_IFMT == unix.S_IFLNK {
		mode |= 0o777
	}
	return stamp{mode, uint64(s.Size), s.Ino, uint64(s.Mtim.Nano()), uint64(s.Ctim.Nano())}, nil
}

func (s stamp) is(kind uint64) bool { return s.mode&unix.S_IFMT == kind }

// openContents reads a file, or the target of a link.
func openContents(path string, s stamp) (io.ReadCloser, error) {
	if s.is(unix.S_IFLNK) {
		target, err := os.Readlink(path)
		return io.NopCloser(strings.NewReader(target)), err
	}
	return openFile(path)
}

// baselineWriter records a folder as it is unpacked. A nil one records nothing.
// Its methods take paths as the unpacker has them.
type baselineWriter struct {
	dir, prefix string
	files       [2]*os.File
	index       encoder
	contents    *bufio.Writer
	start, end  uint64          // of the current file's contents
	recorded    map[string]bool // nil if the folder held nothing beforehand
	buffer      []byte
}

func newBaselineWriter(store *os.Root, dir, top string, occupied bool) (_ *baselineWriter, err error) {
	b := &baselineWriter{dir: dir, buffer: make([]byte, bufferSize)}
	if top != "" {
		b.prefix = top + "/"
	}
	if occupied {
		b.recorded = map[string]bool{}
	}
	for i, name := range []string{baselineIndex, baselineContents} {
		if b.files[i], err = store.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
			b.close()
			return nil, err
		}
	}
	b.index, b.contents = newEncoder(b.files[0], baselineMagic), bufio.NewWriterSize(b.files[1], 8*bufferSize)
	return b, nil
}

func (b *baselineWriter) close() {
	for _, file := range b.files {
		file.Close()
	}
}

func (b *baselineWriter) wants(path string) bool { return b != nil && gitPrefix(path) == "" }

func (b *baselineWriter) Write(p []byte) (int, error) {
	b.end += uint64(len(p))
	return b.contents.Write(p)
}

// tee keeps what is read from r, for a call of addTeed once the file is in place.
func (b *baselineWriter) tee(path string, r io.Reader) io.Reader {
	if !b.wants(path) {
		return r
	}
	return io.TeeReader(r, b)
}

func (b *baselineWriter) addTeed(path string) error {
	if !b.wants(path) {
		return nil
	}
	path = strings.TrimPrefix(path, b.prefix)
	s, err := stampOf(b.dir + "/" + path)
	if err == nil {
		b.record(path, s)
	}
	return err
}

func (b *baselineWriter) addFromDisk(path string) error {
	if !b.wants(path) {
		return nil
	}
	return b.adopt(strings.TrimPrefix(path, b.prefix))
}

func (b *baselineWriter) record(path string, s stamp) {
	b.index.numbers(tagEntry, b.start, s.mode, b.end-b.start, s.inode, s.modified, s.changed)
	b.index.text(path)
	b.start = b.end
	if b.recorded != nil {
		b.recorded[path] = true
	}
}

// adopt records what is on disk at path, which is relative to the folder.
func (b *baselineWriter) adopt(path string) error {
	full := b.dir + "/" + path
	s, err := stampOf(full)
	switch {
	case err != nil:
		return err
	case s.is(unix.S_IFDIR):
		return b.adoptChildren(path)
	case !s.is(unix.S_IFREG) && !s.is(unix.S_IFLNK):
		return nil
	}
	contents, err := openContents(full, s)
	if err != nil {
		return err
	}
	defer contents.Close()
	if err := copyExactly(b, contents, int64(s.size), full, b.buffer); err != nil {
		return err
	}
	b.record(path, s)
	return nil
}

func (b *baselineWriter) adoptChildren(path string) error {
	children, err := os.ReadDir(b.dir + "/" + path)
	for _, child := range children {
		if childPath := join(path, child.Name()); err == nil && !b.recorded[childPath] && !isGitName(child.Name()) {
			err = b.adopt(childPath)
		}
	}
	return err
}

func (b *baselineWriter) finish() error {
	// Files that the image had there are no changes.
	if b.recorded != nil {
		if err := b.adoptChildren(""); err != nil {
			return err
		}
	}
	if err := b.contents.Flush(); err != nil {
		return err
	}
	b.index.numbers(tagEnd)
	return b.index.Flush()
}

// original is a file or link in a baseline, or else a folder with children.
type original struct {
	stamp
	offset   int64
	children map[string]*original
}

func (o *original) child(name string) *original {
	if o.children == nil {
		o.children = map[string]*original{}
	}
	if o.children[name] == nil {
		o.children[name] = &original{}
	}
	return o.children[name]
}

// readBaseline returns the recorded folder, and when the record ended.
func readBaseline(store *os.Root) (top *original, ended uint64, err error) {
	file, err := store.Open(baselineIndex)
	if isMissing(err) {
		return nil, 0, fault.New(fault.NotFound,
			"there is no copied folder to compare with: create the sandbox with --copy")
	}
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, 0, err
	}
	top, err = decodeBaseline(file)
	return top, uint64(info.ModTime().UnixNano()), err
}

func decodeBaseline(r io.Reader) (*original, error) {
	top := &original{}
	d := newDecoder(r, baselineMagic, "the record of the copied folder")
	for d.number() == tagEntry {
		entry := original{offset: d.size(), stamp: stamp{d.number(), d.number(), d.number(), d.number(), d.number()}}
		path := d.text()
		if checkPath(path) != nil {
			d.damaged("a path is invalid")
		}
		node := top
		for name := range strings.SplitSeq(path, "/") {
			node = node.child(name)
		}
		*node = entry
	}
	return top, d.err
}
