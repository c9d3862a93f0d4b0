package workspace

import (
	"cmp"
	"io"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A change stream has, after its version, 1 if contents are included and else 0. Then come records:
//
//	tagEntry          a path, the old and the new mode and size (zeros when absent), any old and new contents
//	tagAbout          the folder, a fingerprint, an edition and the writer's time
//	tagDetailedEntry  a path, HostKnown, Token, Edition and Written; then for Old, New and Host the mode, the size
//	                  and a source, which is 0 if contents follow or else the place, from 1, of an earlier version
//	                  that this one is; then the contents
//	tagFailure        a code and a message, and nothing after it
//	tagEnd
//
// Only a reader that asks for details is sent tagAbout and tagDetailedEntry.

// ReadChanges reads a guest's WriteChanges stream to its end mark.
func ReadChanges(r io.Reader, l Limits) (*ChangeSet, error) {
	s := &ChangeSet{room: l.Spool}
	if err := s.read(newDecoder(r, changesFormat), newBudget(l), false); err != nil {
		s.Close()
		return nil, userError(err)
	}
	return s, nil
}

func (s *ChangeSet) read(d *decoder, b *budget, fromHost bool) error {
	s.listOnly = d.number() == 0
	for d.err == nil {
		switch tag := d.number(); tag {
		case tagEntry, tagDetailedEntry:
			d.fail(s.readEntry(d, b, tag == tagDetailedEntry, fromHost))
		case tagAbout:
			s.About = About{d.text(), d.text(), d.number(), max(0, time.Since(time.Unix(0, d.size())))}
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

func (s *ChangeSet) readEntry(d *decoder, b *budget, detailed, fromHost bool) error {
	c := Change{Path: d.path()}
	var versions [3]*File
	var sources [3]uint64
	if detailed {
		c.HostKnown, c.Token, c.Edition, c.Written = d.number() != 0, Token(d.number()), d.number(), d.size()
		for i := range versions {
			versions[i], sources[i] = d.file(), d.number()
		}
	} else if versions[0], versions[1] = d.file(), d.file(); versions[0] == nil && versions[1] == nil {
		d.damaged("a change is empty")
	}
	var sizes []int64
	for i, f := range versions {
		if from := sources[i]; from > uint64(i) || from > 0 && versions[from-1] == nil {
			d.damaged("a version refers to one that is not there")
		} else if f != nil && from == 0 && !s.listOnly {
			sizes = append(sizes, f.Size)
		}
	}
	if d.err != nil {
		return d.err
	}
	if gitPrefix(c.Path) != "" && !fromHost {
		return fault.New(fault.Forbidden, "the sandbox sent a change to %q, but may not write in a .git", c.Path)
	}
	if err := b.charge(c.Path, sizes...); err != nil {
		return err
	}
	for i, f := range versions {
		switch {
		case sources[i] > 0:
			versions[i] = versions[sources[i]-1]
		case f != nil && !s.listOnly:
			size := f.Size
			if err := s.keep(f, io.LimitReader(d, size)); err != nil || f.Size < size {
				return cmp.Or(err, io.ErrUnexpectedEOF)
			}
		}
	}
	c.Old, c.New, c.Host = versions[0], versions[1], versions[2]
	c.Kind = KindOf(c.Old, c.New)
	s.Changes = append(s.Changes, c)
	return nil
}

func (d *decoder) file() *File {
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

// stamp gives a file's mode and size as stat would.
func (f *File) stamp() stamp {
	switch {
	case f == nil:
		return stamp{}
	case f.Mode.Type() == fs.ModeSymlink:
		return stamp{mode: unix.S_IFLNK | 0o777, size: uint64(f.Size)}
	}
	return stamp{mode: unix.S_IFREG | uint64(f.Mode.Perm()), size: uint64(f.Size)}
}

func (e encoder) about(a About) {
	e.numbers(tagAbout)
	e.text(a.Dir)
	e.text(a.Fingerprint)
	e.numbers(a.Edition, uint64(time.Now().UnixNano()))
}

// details starts a tagDetailedEntry, up to its versions.
func (e encoder) details(c Change) {
	e.numbers(tagDetailedEntry)
	e.text(c.Path)
	e.numbers(bit(c.HostKnown), uint64(c.Token), c.Edition, uint64(c.Written))
}

// Send writes the set, in detail, for ReadChanges or Update.
func (s *ChangeSet) Send(w io.Writer) error {
	out, buffer := newEncoder(w, changesFormat), make([]byte, bufferSize)
	out.numbers(1)
	out.about(s.About)
	for _, c := range s.Changes {
		out.details(c)
		versions := []*File{c.Old, c.New, c.Host}
		var sent []*File
		for i, f := range versions {
			source := slices.Index(versions[:i], f) + 1
			if f == nil {
				source = 0
			} else if source == 0 {
				sent = append(sent, f)
			}
			out.numbers(f.stamp().mode, f.stamp().size, uint64(source))
		}
		for _, f := range sent {
			if err := copyExactly(out, f.Open(), f.Size, c.Path, buffer); err != nil {
				return userError(err)
			}
		}
	}
	out.numbers(tagEnd)
	return out.Flush()
}
