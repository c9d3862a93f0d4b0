package workspace

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A change stream has, after its version, 1 if contents are included and else 0.
// Each entry is a path, the old and the new mode and size (zeros when absent),
// and then any old and new contents. It closes with tagEnd, or with tagFailure,
// a code and a message.
const changesMagic = "kosa8 changes\n"

// ChangeOptions adjusts WriteChanges.
type ChangeOptions struct {
	All      bool // include what git ignores
	Contents bool // include what a patch or Apply needs, not just the list
}

// WriteChanges writes, for ReadChanges, how the files and links in dir differ
// from the baseline that Unpack recorded, or with none from an empty folder.
// It never lists a .git.
func WriteChanges(w io.Writer, dir string, baseline *os.Root, o ChangeOptions) error {
	s := scanner{dir: dir, options: o, out: newEncoder(w, changesMagic), buffer: make([]byte, bufferSize)}
	if o.Contents {
		s.out.numbers(1)
	} else {
		s.out.numbers(0)
	}
	err := userError(s.run(baseline))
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
	dir       string
	options   ChangeOptions
	out       encoder
	inEntry   bool // an entry is partly written, so more bytes would pass for its contents
	originals *os.File
	ended     uint64
	buffer    []byte
}

func (s *scanner) run(baseline *os.Root) (err error) {
	top := &original{}
	if baseline != nil {
		if top, s.ended, err = readBaseline(baseline); err != nil {
			return err
		}
		if s.originals, err = baseline.Open(baselineContents); err != nil {
			return err
		}
		defer s.originals.Close()
	}
	// A folder that is not there at all must not read as an order to delete everything.
	if _, err := os.Stat(s.dir); err != nil {
		return err
	}
	return s.scanFolder("", top, true, ignoreRules{})
}

// scanFolder compares a folder that was there before, is there now, or both.
func (s *scanner) scanFolder(path string, before *original, present bool, rules ignoreRules) error {
	names := slices.Collect(maps.Keys(before.children))
	if present {
		children, err := os.ReadDir(s.dir + "/" + path)
		if err != nil && !isMissing(err) {
			return err
		}
		for _, child := range children {
			if before.children[child.Name()] == nil && !isGitName(child.Name()) {
				names = append(names, child.Name())
			}
		}
	}
	if !s.options.All {
		rules = rules.enter(s.dir, path, present)
	}
	slices.Sort(names)
	for _, name := range names {
		if err := s.scanName(join(path, name), before.children[name], present, rules); err != nil {
			return err
		}
	}
	return nil
}

func (s *scanner) scanName(path string, before *original, parentPresent bool, rules ignoreRules) (err error) {
	if before == nil {
		before = &original{}
	}
	var now stamp
	if parentPresent {
		if now, err = stampOf(s.dir + "/" + path); err != nil && !isMissing(err) {
			return err
		}
	}
	isFolder := now.is(unix.S_IFDIR)
	if !now.is(unix.S_IFREG) && !now.is(unix.S_IFLNK) {
		now = stamp{}
	}
	// A file stamped in the clock tick in which the baseline ended could have changed since, unseen.
	untouched := now == before.stamp && (now.mode == 0 || now.changed < s.ended)
	if !untouched && !rules.ignores(path, false) {
		if err := s.compare(path, before, now); err != nil {
			return err
		}
	}
	if (isFolder || before.children != nil) && !rules.ignores(path, true) {
		return s.scanFolder(path, before, isFolder, rules)
	}
	return nil
}

func (s *scanner) compare(path string, before *original, now stamp) error {
	if now.mode == before.mode && now.size == before.size {
		contents, err := openContents(s.dir+"/"+path, now)
		if err != nil {
			return err
		}
		defer contents.Close()
		if same, err := sameContents(contents, s.original(before), s.buffer); same || err != nil {
			return err
		}
	}
	return s.writeEntry(path, before, now)
}

func (s *scanner) original(o *original) io.Reader {
	return io.NewSectionReader(s.originals, o.offset, int64(o.size))
}

func (s *scanner) writeEntry(path string, before *original, now stamp) (err error) {
	if err := checkPath(path); err != nil {
		return err
	}
	var contents io.ReadCloser
	if s.options.Contents && now.mode != 0 {
		if contents, err = openContents(s.dir+"/"+path, now); err != nil {
			return err
		}
		defer contents.Close()
	}
	s.out.numbers(tagEntry)
	s.out.text(path)
	s.out.numbers(before.mode, before.size, now.mode, now.size)
	if s.options.Contents {
		err = copyExactly(s.out, s.original(before), int64(before.size), "the record of "+path, s.buffer)
	}
	if err == nil && contents != nil {
		err = copyExactly(s.out, contents, int64(now.size), path, s.buffer)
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
