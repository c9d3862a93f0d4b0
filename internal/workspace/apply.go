package workspace

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// ApplyOptions adjusts Apply.
type ApplyOptions struct {
	DryRun bool // check, but write nothing
	// Merge, if set, is given each text file that both sides changed. It says whether lines clashed.
	Merge   func(base, ours, theirs []byte) (merged []byte, clashed bool, _ error)
	Markers bool // write a file whose lines clashed, with the marks that Merge put there

	inGuest bool // modes are exact, and a .git may be written
	owner   *Owner
}

// A ConflictError names the files that are not as the changes expect. Nothing was written.
type ConflictError struct {
	Paths   []string
	merging bool
}

func (e *ConflictError) Error() string {
	remedy := "merge them with kosa8 apply --merge"
	if e.merging {
		remedy = "have clashing lines of text marked with kosa8 apply --markers"
	}
	return "nothing was written, as these changed on the host after they were copied: " + Names(e.Paths) + "; " +
		remedy + ", restore them, or leave each out with -- ':!PATH'"
}

func conflict(merging bool, paths ...string) error {
	slices.Sort(paths)
	return fault.New(fault.Conflict, "%w", &ConflictError{paths, merging})
}

// Names lists paths for a message.
func Names(paths []string) string {
	names := make([]string, len(paths))
	for i, path := range paths {
		names[i] = termtext.Name(path)
	}
	return strings.Join(names, ", ")
}

// Apply makes all the changes in dir, or none. It returns those that it made,
// which leaves out files that already were as they should be.
func (s *ChangeSet) Apply(dir string, o ApplyOptions) (written []Change, err error) {
	if err := s.CheckContents(); err != nil {
		return nil, err
	}
	t, err := openTree(dir, !o.inGuest)
	if err != nil {
		return nil, userError(err)
	}
	defer t.closeFrom(0)
	p := planner{ApplyOptions: o, tree: t, leaving: map[inode]string{}, buffer: make([]byte, bufferSize)}
	steps, err := p.plan(s.Changes)
	if err == nil && !o.DryRun && len(steps) > 0 {
		err = (&transaction{ApplyOptions: o, tree: t}).run(steps)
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
	ApplyOptions
	set     *ChangeSet
	tree    *tree
	leaving map[inode]string // files to delete
	buffer  []byte
}

// rebase makes each change start from what the host last had, unless the host's file is back as it was copied.
func (p *planner) rebase(changes []Change) error {
	p.set = &ChangeSet{}
	for _, c := range changes {
		if c.HostKnown && !p.inGuest {
			remembered, err := p.hostHas(c.Path, c.Host)
			asCopied := false
			if err == nil && !remembered {
				asCopied, err = p.hostHas(c.Path, c.Old)
			}
			if err != nil {
				return err
			}
			if !asCopied {
				c.Old = c.Host
			}
		}
		if c.Kind = KindOf(c.Old, c.New); c.Old != c.New {
			p.set.Changes = append(p.set.Changes, c)
		}
	}
	return nil
}

func (p *planner) hostHas(path string, want *File) (bool, error) {
	parent, name, found, err := p.tree.find(path)
	if found == nil || found.IsDir() {
		return want == nil, err
	}
	return p.holds(parent, name, found, want)
}

// plan puts deletions first, as they clear the way for the rest.
func (p *planner) plan(changes []Change) (steps []step, err error) {
	if err := p.rebase(changes); err != nil {
		return nil, err
	}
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
		return nil, conflict(p.Merge != nil, conflicts...)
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
	if isResult || isOriginal || err != nil {
		return pending, err
	}
	return p.merge(s, parent, name)
}

// merge makes the step write both sides' changes, if all three versions are text.
func (p *planner) merge(s *step, parent *folder, name string) (verdict, error) {
	if p.Merge == nil || s.New == nil || !s.found.Mode().IsRegular() || s.found.Size() > MaxTextSize {
		return conflicting, nil
	}
	file, err := parent.openContents(name, s.found.Mode())
	if err != nil {
		return conflicting, err
	}
	defer file.Close()
	found, err := io.ReadAll(io.LimitReader(file, MaxTextSize+1))
	if err != nil {
		return conflicting, err
	}
	var texts [3][]byte
	for i, f := range []*File{s.Old, FileOf(s.found.Mode(), found), s.New} {
		var isText bool
		if texts[i], isText, err = f.Text(); !isText || f != nil && !f.Mode.IsRegular() {
			return conflicting, err
		}
	}
	merged, clashed, err := p.Merge(texts[0], texts[1], texts[2])
	if err != nil || clashed && !p.Markers {
		return conflicting, err
	}
	s.Kind, s.Merged, s.Clashed = Modified, true, clashed
	s.Old, s.New = cmp.Or(s.Old, s.New), FileOf(s.New.Mode, merged)
	if bytes.Equal(merged, found) && s.found.Mode().Perm() == s.resultMode() {
		return alreadyMade, nil
	}
	return pending, nil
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
	contents, err := parent.openContents(name, found.Mode())
	if err != nil {
		return false, err
	}
	defer contents.Close()
	return sameContents(contents, want.Open(), p.buffer)
}
