package workspace

import (
	"io"
	"math/bits"
	"time"

	"golang.org/x/sys/unix"
)

// A Token stands for what stat says of a file on the host. The baseline keeps it, so that a sync need not read or send
// a file whose token is the same.
type Token uint64

const (
	notFromHost Token = 0
	// Absent is the token of a path that holds no file or link.
	Absent = notFromHost
	// Unsure is the token of a file that must be read whatever the baseline has.
	Unsure Token = 1

	tokenRecord = "KOSA8.token" // in a tar header
)

// token is Unsure while the file could be written again without its times changing.
func (s stamp) token(now time.Time) Token {
	tick := 20 * time.Millisecond
	if s.changed%uint64(time.Second) == 0 {
		tick = 2 * time.Second // the file system keeps no fractions
	}
	switch {
	case !s.isFileOrLink():
		return Absent
	case now.Sub(time.Unix(0, int64(s.changed))).Abs() < tick:
		return Unsure
	}
	const golden = 0x9e3779b97f4a7c15
	var mixed uint64
	for _, n := range [...]uint64{s.mode, s.size, s.inode, s.modified, s.changed} {
		high, low := bits.Mul64(mixed^n, golden)
		mixed = high ^ low
	}
	return Token(mixed | 2)
}

func tokenAt(path string) Token {
	now := time.Now()
	s, _ := stampOf(path) // Absent
	return s.token(now)
}

// A Folder reads files on the host without following a link on the way, which a sandbox may have put there.
// It is not safe for concurrent use.
type Folder struct{ tree *tree }

// OpenFolder opens a folder, which must be closed.
func OpenFolder(dir string) (Folder, error) {
	t, err := openTree(dir, false)
	return Folder{t}, userError(err)
}

// Close releases the folder.
func (f Folder) Close() { f.tree.closeFrom(0) }

// Token returns a path's token. Paths in order are quickest.
func (f Folder) Token(path string) (Token, error) {
	above, name := split(path)
	var stat unix.Stat_t
	now, fd := time.Now(), 0
	parent, err := f.tree.folder(above, nil)
	if err == nil {
		fd, err = parent.descriptor()
	}
	if err == nil {
		err = unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	}
	if isAbsent(err) {
		return Absent, nil
	}
	return stampFrom(&stat).token(now), userError(err)
}

// Read keeps a file or link, as it is now, with a set's contents. It returns nil if there is none.
func (f Folder) Read(path string, into *ChangeSet) (*File, error) {
	parent, name, found, err := f.tree.find(path)
	if found == nil || !isFileOrLink(found.Mode()) {
		return nil, userError(err)
	}
	contents, err := parent.openContents(name, found.Mode())
	if err != nil {
		return nil, userError(err)
	}
	defer contents.Close()
	file := fileWithMode(found.Mode())
	// What a growing file gains from here on is for the next sync.
	return file, userError(into.keep(file, io.LimitReader(contents, found.Size())))
}
