package workspace

import (
	"cmp"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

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

// Change is what happened to one file or link.
type Change struct {
	Path     string // relative to the copied folder
	Kind     Kind
	Old, New *File // nil when absent
}

// File is one version of a file or link.
type File struct {
	Mode   fs.FileMode // permissions, and fs.ModeSymlink for a link
	Size   int64
	offset int64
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

// ChangeSet is a checked list of changes. It must be closed.
type ChangeSet struct {
	Changes []Change // sorted by path
	spool   *os.File // nil without contents
	spooled int64
}

// ReadChanges reads a guest's WriteChanges stream to its end.
func ReadChanges(r io.Reader, l Limits) (*ChangeSet, error) {
	s := &ChangeSet{}
	if err := s.read(newDecoder(r, changesMagic, "the list of changes"), newBudget(l)); err != nil {
		s.Close()
		return nil, userError(err)
	}
	return s, nil
}

// Close releases the contents.
func (s *ChangeSet) Close() error {
	if s.spool == nil {
		return nil
	}
	return s.spool.Close()
}

// CheckContents fails if the changes were sent as a list only.
func (s *ChangeSet) CheckContents() error {
	if s.spool == nil {
		return fault.New(fault.Invalid, "the changes were sent without their contents")
	}
	return nil
}

// Open reads a file's contents or a link's target; for nil, nothing.
// CheckContents must have passed.
func (s *ChangeSet) Open(f *File) *io.SectionReader {
	if f == nil {
		f = &File{}
	}
	return io.NewSectionReader(s.spool, f.offset, f.Size)
}

func (s *ChangeSet) read(d *decoder, b *budget) (err error) {
	if d.number() != 0 {
		if s.spool, err = os.CreateTemp("", "kosa8-changes-"); err != nil {
			return err
		}
		if err := os.Remove(s.spool.Name()); err != nil {
			return err
		}
	}
	buffer := make([]byte, bufferSize)
	for d.err == nil {
		switch d.number() {
		case tagEntry:
			d.fail(s.readEntry(d, b, buffer))
		case tagFailure:
			d.fail(guestFailure(fault.Code(d.text()), d.text()))
		case tagEnd:
			d.fail(s.sortAndCheck())
			return d.err
		default:
			d.damaged("a record is of an unknown kind")
		}
	}
	return d.err
}

func guestFailure(code fault.Code, message string) error {
	known := []fault.Code{fault.NotFound, fault.Forbidden, fault.Exhausted, fault.Corrupt, fault.Incompatible}
	if !slices.Contains(known, code) {
		code = fault.GuestFailed
	}
	return fault.New(code, "the sandbox could not list its changes: %s", message)
}

func (s *ChangeSet) readEntry(d *decoder, b *budget, buffer []byte) error {
	c := Change{Path: d.text(), Kind: Modified, Old: decodeFile(d), New: decodeFile(d)}
	switch {
	case c.Old == nil && c.New == nil:
		d.damaged("a change is empty")
	case c.Old == nil:
		c.Kind = Added
	case c.New == nil:
		c.Kind = Deleted
	}
	if d.err != nil {
		return d.err
	}
	if err := checkPath(c.Path); err != nil {
		return err
	}
	if gitPrefix(c.Path) != "" {
		return fault.New(fault.Forbidden, "the sandbox sent a change to %q, but may not write in a .git", c.Path)
	}
	var sent []*File
	var sizes []int64
	for _, f := range []*File{c.Old, c.New} {
		if f != nil && s.spool != nil {
			sent, sizes = append(sent, f), append(sizes, f.Size)
		}
	}
	if err := b.charge(c.Path, sizes...); err != nil {
		return err
	}
	for _, f := range sent {
		n, err := io.CopyBuffer(struct{ io.Writer }{s.spool}, io.LimitReader(d, f.Size), buffer)
		if err != nil || n < f.Size {
			return cmp.Or(err, io.ErrUnexpectedEOF)
		}
		f.offset, s.spooled = s.spooled, s.spooled+n
	}
	s.Changes = append(s.Changes, c)
	return nil
}

func decodeFile(d *decoder) *File {
	mode, size := d.number(), d.size()
	switch kind := mode &^ 0o777; {
	case kind == unix.S_IFREG:
		return &File{Mode: fs.FileMode(mode & 0o777), Size: size}
	case kind == unix.S_IFLNK && size > 0 && size <= maxPathLength:
		return &File{Mode: fs.ModeSymlink | 0o777, Size: size}
	case mode != 0 || size != 0:
		d.damaged("an entry is neither a file nor a link")
	}
	return nil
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
	return slices.BinarySearchFunc(s.Changes, Change{Path: path}, byPath)
}

func (s *ChangeSet) under(folder string) []Change {
	first, _ := s.search(folder + "/")
	end, _ := s.search(folder + "0") // the byte after the slash
	return s.Changes[first:end]
}

// kindAt returns "" for a path that did not change.
func (s *ChangeSet) kindAt(path string) Kind {
	if i, found := s.search(path); found {
		return s.Changes[i].Kind
	}
	return ""
}
