package workspace

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Scope says which files WriteChanges sends, besides those that are wanted.
type Scope uint8

// The scopes.
const (
	Changed Scope = iota
	NoOthers
	Everything
)

// ChangeOptions adjusts WriteChanges.
type ChangeOptions struct {
	All      bool // include what git ignores
	Contents bool // include what a patch or Apply needs, not just the list
	// Wanted, if set, is a stream from WriteWanted. The changes are then sent in detail, and Scope applies.
	Wanted io.Reader
	Scope  Scope
}

// WriteChanges writes, for ReadChanges, how the files and links in dir differ
// from the baseline that Unpack recorded, or with none from an empty folder.
// It never lists a .git.
func WriteChanges(w io.Writer, dir string, store *os.Root, o ChangeOptions) error {
	s := scanner{dir: dir, ChangeOptions: o, out: newEncoder(w, changesFormat), buffer: make([]byte, bufferSize)}
	s.out.numbers(bit(o.Contents))
	err := userError(s.run(store))
	if err == nil {
		s.out.numbers(tagEnd)
		return userError(s.out.Flush())
	}
	if !s.inEntry {
		s.out.numbers(tagFailure)
		s.out.text(string(fault.CodeOf(err)))
		s.out.text(err.Error()[:min(len(err.Error()), maxPathLength)])
	}
	_ = s.out.Flush() // err says more
	return err
}

type scanner struct {
	ChangeOptions
	baseline
	dir       string
	out       encoder
	inEntry   bool // an entry is partly written, so more bytes would pass for its contents
	originals *os.File
	buffer    []byte
}

// place is what the scanner knows of the folder that it is in.
type place struct {
	present bool
	rules   ignoreRules
	changed uint64 // when a name last came or went in it, or in the nearest that is present
	moved   uint64 // when it, or one above it, may last have been renamed; that leaves its files' times alone
}

func (s *scanner) run(store *os.Root) (err error) {
	if s.baseline, err = readBaseline(store, nil); err != nil {
		return err
	}
	if store != nil {
		if s.originals, err = store.Open(baselineContents); err != nil {
			return err
		}
		defer s.originals.Close()
	}
	if s.Wanted != nil {
		if err := s.top.markWanted(s.Wanted, s.dir); err != nil {
			return err
		}
		// At once, as the reader tells the clock's lag by it.
		s.out.about(About{Dir: s.dir, Fingerprint: s.fingerprint, Edition: s.edition})
		if err := s.out.Flush(); err != nil {
			return err
		}
	}
	// A folder that is not there at all must not read as an order to delete everything.
	top, err := stampOf(s.dir + "/.")
	if err != nil {
		return err
	}
	return s.scanFolder("", s.top, place{present: true, changed: top.changed})
}

// scanFolder compares a folder that was there before, is there now, or both.
func (s *scanner) scanFolder(path string, before *original, at place) error {
	var names []string
	for name, child := range before.children {
		if s.Scope != NoOthers || child.wanted || child.leadsToWanted {
			names = append(names, name)
		}
	}
	if at.present && s.Scope != NoOthers {
		children, err := os.ReadDir(s.dir + "/" + path)
		if err != nil && !isMissing(err) {
			return err
		}
		for _, child := range children {
			if before.children[child.Name()] == nil && !isOwnName(child.Name()) {
				names = append(names, child.Name())
			}
		}
	}
	if !s.All {
		at.rules = at.rules.enter(s.dir, path, at.present)
	}
	slices.Sort(names)
	for _, name := range names {
		if err := s.scanName(join(path, name), before.children[name], at); err != nil {
			return err
		}
	}
	return nil
}

func (s *scanner) scanName(path string, before *original, at place) (err error) {
	if before == nil {
		before = &original{}
	}
	var found, now stamp
	if at.present {
		if found, err = stampOf(s.dir + "/" + path); err != nil && !isMissing(err) {
			return err
		}
	}
	written := max(at.changed, at.moved)
	if found.isFileOrLink() {
		now, written = found, max(found.changed, at.moved)
	}
	// A file stamped in the clock tick in which the baseline ended could have changed since, unseen.
	untouched := now == before.stamp && (now.mode == 0 || now.changed < s.ended)
	evenIfSame := before.wanted || s.Scope == Everything && now.mode != 0
	if (evenIfSame || !untouched && s.Scope != NoOthers) && (before.forced || !at.rules.ignores(path, false)) {
		same, err := untouched, error(nil)
		if !same {
			same, err = s.compare(path, before, now)
		}
		if err == nil && (!same || evenIfSame) {
			err = s.writeEntry(Change{Path: path, Edition: before.edition, Written: int64(written)}, before, now, same)
		}
		if err != nil {
			return err
		}
	}
	if at.present = found.is(unix.S_IFDIR); at.present {
		if at.changed = found.changed; found.inode != before.folderInode {
			at.moved = max(at.moved, found.changed)
		}
	}
	if (at.present || before.children != nil) && (s.Scope == NoOthers || !at.rules.ignores(path, true)) {
		return s.scanFolder(path, before, at)
	}
	return nil
}

func (s *scanner) compare(path string, before *original, now stamp) (same bool, _ error) {
	if now.mode != before.mode || now.size != before.size {
		return false, nil
	}
	contents, err := openContents(s.dir+"/"+path, now)
	if err != nil {
		return false, err
	}
	defer contents.Close()
	return sameContents(contents, before.open(s.originals), s.buffer)
}

func (o *original) open(contents io.ReaderAt) io.Reader {
	return io.NewSectionReader(contents, o.offset, int64(o.size))
}

func (s *scanner) writeEntry(c Change, before *original, now stamp, same bool) (err error) {
	if err := checkPath(c.Path); err != nil {
		return err
	}
	var contents io.ReadCloser
	if s.Contents && now.mode != 0 && !same {
		if contents, err = openContents(s.dir+"/"+c.Path, now); err != nil {
			return err
		}
		defer contents.Close()
	}
	if s.Wanted != nil {
		s.out.details(c)
		s.out.numbers(before.mode, before.size, 0, now.mode, now.size, bit(same && now.mode != 0), 0, 0, 0)
	} else {
		s.out.numbers(tagEntry)
		s.out.text(c.Path)
		s.out.numbers(before.mode, before.size, now.mode, now.size)
	}
	if s.Contents {
		err = copyExactly(s.out, before.open(s.originals), int64(before.size), "the record of "+c.Path, s.buffer)
	}
	if err == nil && contents != nil {
		err = copyExactly(s.out, contents, int64(now.size), c.Path, s.buffer)
	}
	s.inEntry = err != nil
	return err
}

func sameContents(a, b io.Reader, buffer []byte) (bool, error) {
	half := len(buffer) / 2
	for {
		var parts [2][]byte
		for i, r := range [2]io.Reader{a, b} {
			n, err := io.ReadFull(r, buffer[i*half:][:half])
			if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
				return false, err
			}
			parts[i] = buffer[i*half:][:n]
		}
		if same := bytes.Equal(parts[0], parts[1]); !same || len(parts[0]) < half {
			return same, nil
		}
	}
}
