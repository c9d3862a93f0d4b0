package workspace

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Kind says what happened to a path.
type Kind string

// The kinds of change. Modified covers contents, mode, and a file and a link trading places.
const (
	Added    Kind = "added"
	Modified Kind = "modified"
	Deleted  Kind = "deleted"
)

// KindOf returns "" for one and the same version.
func KindOf(before, after *File) Kind {
	switch {
	case before == after:
		return ""
	case before == nil:
		return Added
	case after == nil:
		return Deleted
	}
	return Modified
}

// Change is what happened to one file or link.
type Change struct {
	Path     string // relative to the copied folder
	Kind     Kind   // empty if Old is New, for a path that was asked for and has not changed
	Old, New *File  // nil when absent

	// Host, if HostKnown, is the version that the host has, or last had from the sandbox, where Old may not be.
	Host      *File
	HostKnown bool
	Token     Token // of Host, on its way into a baseline

	Edition uint64 // of the sync that last set Old
	Written int64  // when New came to be, at the latest: Unix nanoseconds by the guest's clock

	Merged, Clashed bool // set by Apply
}

// MaxTextSize bounds memory. A larger file counts as binary.
const MaxTextSize = 8 << 20

// File is one version of a file or link.
type File struct {
	Mode   fs.FileMode // permissions, and fs.ModeSymlink for a link
	Size   int64
	source io.ReaderAt
	offset int64
}

func fileWithMode(mode fs.FileMode) *File {
	if mode.Type() == fs.ModeSymlink {
		return &File{Mode: fs.ModeSymlink | 0o777}
	}
	return &File{Mode: mode.Perm()}
}

// FileAt returns a file whose contents are read on demand.
func FileAt(mode fs.FileMode, size int64, source io.ReaderAt) *File {
	f := fileWithMode(mode)
	f.Size, f.source = size, source
	return f
}

// FileOf returns a file that is held in memory.
func FileOf(mode fs.FileMode, data []byte) *File {
	return FileAt(mode, int64(len(data)), bytes.NewReader(data))
}

// WithMode returns the same contents under another mode.
func (f File) WithMode(mode fs.FileMode) *File {
	f.Mode = mode
	return &f
}

// GitMode is the mode as git sees it: a link, or a file that its owner can or cannot run.
func (f *File) GitMode() int {
	switch {
	case f.Mode.Type() == fs.ModeSymlink:
		return 0o120000
	case f.Mode&0o100 != 0:
		return 0o100755
	}
	return 0o100644
}

// Open reads a file's contents or a link's target; for nil, nothing. Its set's CheckContents must have passed.
func (f *File) Open() *io.SectionReader {
	if f == nil {
		f = FileOf(0, nil)
	}
	return io.NewSectionReader(f.source, f.offset, f.Size)
}

// Text returns the contents, unless they are binary.
func (f *File) Text() (text []byte, isText bool, _ error) {
	contents := f.Open()
	if contents.Size() > MaxTextSize {
		return nil, false, nil
	}
	text = make([]byte, contents.Size())
	if _, err := io.ReadFull(contents, text); err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, false, err
	}
	return text, true, nil
}

// Same reports whether two versions are one to git, which knows only the owner's right to run a file.
func Same(a, b *File) (bool, error) {
	if a == b || a == nil || b == nil || a.Size != b.Size || a.GitMode() != b.GitMode() {
		return a == b, nil
	}
	return sameContents(a.Open(), b.Open(), make([]byte, min(bufferSize, 2*a.Size+2)))
}

// Identical is Same, with all the permissions.
func Identical(a, b *File) (bool, error) {
	if a != nil && b != nil && a.Mode != b.Mode {
		return false, nil
	}
	return Same(a, b)
}

// ChangeSet is a checked list of changes. One that was read must be closed.
type ChangeSet struct {
	Changes []Change // sorted by path
	About

	listOnly bool
	room     *diskroom.Guard // of the spool; may be nil
	spool    *os.File
	spooled  int64
	buffer   []byte
	sources  []*ChangeSet // that hold its contents
}

// About describes the baseline that a set was compared with. It is zero for an agent too old to say.
type About struct {
	Dir         string // the copied folder, in the guest
	Fingerprint string // of the host's folder at the last sync
	Edition     uint64 // of the last sync
	// Lag is how far the guest's clock may be behind the reader's.
	Lag time.Duration
}

// Close releases the contents.
func (s *ChangeSet) Close() (err error) {
	if s.spool != nil {
		err = s.spool.Close()
	}
	for _, source := range s.sources {
		err = errors.Join(err, source.Close())
	}
	return err
}

// CheckContents fails if the changes were sent as a list only.
func (s *ChangeSet) CheckContents() error {
	if s.listOnly {
		return fault.New(fault.Invalid, "the changes were sent without their contents")
	}
	return nil
}

// keep makes what r gives a file's contents, until the set is closed.
func (s *ChangeSet) keep(f *File, r io.Reader) (err error) {
	if s.spool == nil {
		if s.spool, err = os.CreateTemp(cmp.Or(s.room, new(diskroom.Guard)).Dir, "kosa8-changes-"); err != nil {
			return err
		}
		if err := os.Remove(s.spool.Name()); err != nil {
			return err
		}
	}
	if s.buffer == nil {
		s.buffer = make([]byte, bufferSize)
	}
	f.source, f.offset = s.spool, s.spooled
	f.Size, err = io.CopyBuffer(s.room.Writer(s.spool), r, s.buffer)
	s.spooled += f.Size
	return err
}

// Copy keeps a file of another set, which may be nil, with this one's contents.
func (s *ChangeSet) Copy(f *File) (*File, error) {
	if f == nil {
		return nil, nil
	}
	kept := fileWithMode(f.Mode)
	return kept, s.keep(kept, f.Open())
}

// Keep drops the other changes.
func (s *ChangeSet) Keep(wanted func(Change) bool) {
	s.Changes = slices.DeleteFunc(s.Changes, func(c Change) bool { return !wanted(c) })
}

// Find returns nil for a path that the set does not have.
func (s *ChangeSet) Find(path string) *Change {
	if i, found := s.search(path); found {
		return &s.Changes[i]
	}
	return nil
}

// Between returns what turns one set's files into another's, and takes both sets over. A path that only one has must be
// unchanged in the other, and so their baselines the same, unless whole says that it is absent there.
func Between(from, to *ChangeSet, whole bool) (*ChangeSet, error) {
	between := &ChangeSet{sources: []*ChangeSet{from, to}}
	version := func(s *ChangeSet, c Change) *File {
		if own := s.Find(c.Path); own != nil {
			return own.New
		} else if whole {
			return nil
		}
		return c.Old
	}
	all := slices.Concat(from.Changes, to.Changes)
	slices.SortFunc(all, byPath)
	for _, c := range slices.CompactFunc(all, func(a, b Change) bool { return a.Path == b.Path }) {
		before, after := version(from, c), version(to, c)
		if same, err := Identical(before, after); err != nil {
			return nil, errors.Join(err, between.Close())
		} else if !same {
			change := Change{Path: c.Path, Kind: KindOf(before, after), Old: before, New: after}
			between.Changes = append(between.Changes, change)
		}
	}
	return between, nil
}

// sortAndCheck refuses a set that no pair of real folders could give.
func (s *ChangeSet) sortAndCheck() error {
	slices.SortFunc(s.Changes, byPath)
	for i, c := range s.Changes {
		if i > 0 && s.Changes[i-1].Path == c.Path {
			return fault.New(fault.Corrupt, "the list of changes names %q twice", c.Path)
		}
		for _, inner := range s.under(c.Path) {
			if c.Old != nil && inner.Old != nil || c.New != nil && inner.New != nil {
				return fault.New(fault.Forbidden,
					"the list of changes puts %q inside the file or link %q", inner.Path, c.Path)
			}
		}
	}
	return nil
}

func byPath(a, b Change) int { return strings.Compare(a.Path, b.Path) }

func (s *ChangeSet) search(path string) (int, bool) {
	return slices.BinarySearchFunc(s.Changes, path, func(c Change, path string) int {
		return strings.Compare(c.Path, path)
	})
}

func (s *ChangeSet) under(folder string) []Change {
	first, _ := s.search(folder + "/")
	end, _ := s.search(folder + "0") // the byte after the slash
	return s.Changes[first:end]
}

// kindAt returns "" for a path that did not change.
func (s *ChangeSet) kindAt(path string) Kind {
	if c := s.Find(path); c != nil {
		return c.Kind
	}
	return ""
}
