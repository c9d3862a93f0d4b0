package workspace

import (
	"bufio"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A baseline is two files, so that keeping one costs a sequential write and no
// hashing: the contents of every file and link end to end, and an index.
const (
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
	return stampFrom(&s), nil
}

func stampFrom(s *unix.Stat_t) stamp {
	mode := widen(s.Mode) & (unix.S_IFMT | 0o777)
	if mode&unix.S_IFMT == unix.S_IFLNK {
		mode |= 0o777
	}
	return stamp{mode, uint64(s.Size), s.Ino, uint64(s.Mtim.Nano()), uint64(s.Ctim.Nano())}
}

func (s stamp) is(kind uint64) bool { return s.mode&unix.S_IFMT == kind }

func (s stamp) isFileOrLink() bool { return s.is(unix.S_IFREG) || s.is(unix.S_IFLNK) }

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
	folders     map[string]bool // those that are in the index
	token       Token           // of the current file
	buffer      []byte
}

func newBaselineWriter(store *os.Root, dir, top string, occupied bool) (_ *baselineWriter, err error) {
	b := &baselineWriter{dir: dir, folders: map[string]bool{"": true}, buffer: make([]byte, bufferSize)}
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
	b.index, b.contents = newIndexEncoder(b.files[0], about{}), bufio.NewWriterSize(b.files[1], 8*bufferSize)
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
	for above, _ := split(path); !b.folders[above]; above, _ = split(above) {
		b.folders[above] = true
		if folder, err := stampOf(b.dir + "/" + above); err == nil {
			b.index.original(above, &original{folderInode: folder.inode})
		}
	}
	s.size = b.end - b.start
	b.index.original(path, &original{stamp: s, offset: int64(b.start), token: b.token})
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
	case !s.isFileOrLink():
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
	if b.token = notFromHost; b.recorded != nil {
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
