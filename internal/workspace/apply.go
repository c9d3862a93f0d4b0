package workspace

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// ApplyOptions adjusts Apply.
type ApplyOptions struct {
	DryRun bool // check, but write nothing
}

// conflict names the files that changed on the host after they were copied.
func conflict(paths ...string) error {
	slices.Sort(paths)
	for i, path := range paths {
		paths[i] = termtext.Name(path)
	}
	return fault.New(fault.Conflict, "nothing was written, as these changed on the host after they were copied: %s; "+
		"restore them, or merge the output of kosa8 diff --patch", strings.Join(paths, ", "))
}

// Apply makes all the changes in dir, or none. It returns those that it made,
// which leaves out files that already were as they should be.
func (s *ChangeSet) Apply(dir string, o ApplyOptions) (written []Change, err error) {
	if err := s.CheckContents(); err != nil {
		return nil, err
	}
	t, err := openTree(dir, true)
	if err != nil {
		return nil, userError(err)
	}
	defer t.closeFrom(0)
	p := planner{set: s, tree: t, leaving: map[inode]string{}, buffer: make([]byte, bufferSize)}
	steps, err := p.plan()
	if err == nil && !o.DryRun && len(steps) > 0 {
		err = (&transaction{set: s, tree: t}).run(steps)
	}
	if err != nil {
		return nil, userError(err)
	}
	for _, step := range steps {
		written = append(written, step.Change)
	}
	slices.SortFunc(written, byPath)
	return written, nil
}

// step is a change that is yet to be made.
type step struct {
	Change
	found fs.FileInfo // what has to make way, if anything
}

type verdict int

const (
	conflicting verdict = iota
	pending
	alreadyMade
)

// planner compares the host's folder with a change set, and writes nothing.
type planner struct {
	set     *ChangeSet
	tree    *tree
	leaving map[inode]string // files to delete
	buffer  []byte
}

// plan puts deletions first, as they clear the way for the rest.
func (p *planner) plan() (steps []step, err error) {
	var conflicts []string
	for _, deleting := range []bool{true, false} {
		for _, c := range p.set.Changes {
			if (c.Kind == Deleted) != deleting {
				continue
			}
			s := step{Change: c}
			switch v, err := p.judge(&s); {
			case err != nil:
				return nil, err
			case v == conflicting:
				conflicts = append(conflicts, c.Path)
			case v == pending:
				steps = append(steps, s)
			}
		}
	}
	if conflicts != nil {
		return nil, conflict(conflicts...)
	}
	return steps, nil
}

func (p *planner) judge(s *step) (verdict, error) {
	above, name := split(s.Path)
	parent, err := p.tree.folder(above, nil)
	if blocked, ok := errors.AsType[*blockedError](err); ok {
		// Only a file and a folder trading places explains a file on the way.
		if kind := p.set.kindAt(blocked.path); kind == "" || kind == s.Kind {
			return conflicting, nil
		}
		return whenAbsent(s.Kind), nil
	}
	if err == nil {
		s.found, err = parent.Lstat(name)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return whenAbsent(s.Kind), nil
	case err != nil:
		return conflicting, err
	case s.found.IsDir():
		return p.judgeFolder(s)
	}
	id, shared := inodeOf(s.found)
	if s.Kind == Deleted {
		p.leaving[id] = s.Path
	} else if other, ok := p.leaving[id]; ok && s.Kind == Added && (!shared || strings.EqualFold(other, s.Path)) {
		// A rename that changed only the spelling, on a file system that ignores it.
		s.found = nil
		return pending, nil
	}
	return p.judgeFile(s, parent, name)
}

func whenAbsent(kind Kind) verdict {
	switch kind {
	case Added:
		return pending
	case Deleted:
		return alreadyMade
	}
	return conflicting
}

func (p *planner) judgeFolder(s *step) (verdict, error) {
	if s.Kind == Deleted && len(p.set.under(s.Path)) > 0 {
		return alreadyMade, nil
	}
	if s.Kind != Added {
		return conflicting, nil
	}
	empties, err := holdsOnly(p.tree, s.Path, func(path string) bool { return p.set.kindAt(path) == Deleted })
	if empties {
		return pending, nil
	}
	return conflicting, err
}

// holdsOnly reports whether everything under path is a folder or is allowed.
func holdsOnly(t *tree, path string, allowed func(path string) bool) (bool, error) {
	f, err := t.folder(path, nil)
	if err != nil {
		return false, err
	}
	children, err := fs.ReadDir(f.FS(), ".")
	if err != nil {
		return false, err
	}
	for _, child := range children {
		childPath := join(path, child.Name())
		if isGitName(child.Name()) || !child.IsDir() && !allowed(childPath) {
			return false, nil
		}
		if child.IsDir() {
			if ok, err := holdsOnly(t, childPath, allowed); !ok {
				return false, err
			}
		}
	}
	return true, nil
}

func (p *planner) judgeFile(s *step, parent *folder, name string) (verdict, error) {
	isResult, err := p.holds(parent, name, s.found, s.New)
	if err != nil {
		return conflicting, err
	}
	if isResult && (s.Old == nil || s.found.Mode().Perm() == s.resultMode()) {
		return alreadyMade, nil
	}
	isOriginal, err := p.holds(parent, name, s.found, s.Old)
	if isResult || isOriginal {
		return pending, err
	}
	return conflicting, err
}

// resultMode keeps the host's permissions unless the sandbox changed them.
func (s *step) resultMode() fs.FileMode {
	if s.Old != nil && (s.Old.Mode == s.New.Mode || s.New.Mode.Type() == fs.ModeSymlink) {
		return s.found.Mode().Perm()
	}
	return s.New.Mode.Perm()
}

// holds compares modes as git does, so that a checkout made under another umask is no conflict.
func (p *planner) holds(parent *folder, name string, found fs.FileInfo, want *File) (bool, error) {
	have := File{Mode: found.Mode(), Size: found.Size()}
	if want == nil || !isFileOrLink(have.Mode) || have.Size != want.Size || have.GitMode() != want.GitMode() {
		return false, nil
	}
	var contents io.Reader
	if found.Mode().IsRegular() {
		file, err := parent.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return false, err
		}
		defer file.Close()
		contents = file
	} else {
		target, err := parent.Readlink(name)
		if err != nil {
			return false, err
		}
		contents = strings.NewReader(target)
	}
	return sameContents(contents, p.set.Open(want), p.buffer)
}
