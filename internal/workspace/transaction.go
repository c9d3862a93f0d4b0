package workspace

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
)

// transaction writes every new file in a staging folder, and then only renames.
// What makes way moves into that folder too, so each rename can be taken back.
type transaction struct {
	set     *ChangeSet
	tree    *tree
	staging string
	undo    []func() error
}

func (t *transaction) run(steps []step) error {
	root := t.tree.root()
	t.staging = temporaryName()
	if err := root.Mkdir(t.staging, 0o700); err != nil {
		return err
	}
	if err := t.stageAndSwap(steps); err != nil {
		for _, undo := range slices.Backward(t.undo) {
			if undoErr := undo(); undoErr != nil {
				return fmt.Errorf("%w; going back failed too (%w), and the replaced files are in %s/%s",
					err, undoErr, root.path, t.staging)
			}
		}
		return errors.Join(err, root.RemoveAll(t.staging))
	}
	for _, s := range steps {
		if s.Kind == Deleted {
			t.removeEmptyParents(s.Path)
		}
	}
	return root.RemoveAll(t.staging)
}

func (t *transaction) stageAndSwap(steps []step) error {
	for i, s := range steps {
		if s.New != nil {
			if err := t.stage(s, t.staged("new", i)); err != nil {
				return fmt.Errorf("write %s: %w", s.Path, err)
			}
		}
	}
	for i, s := range steps {
		if err := t.swap(s, i); err != nil {
			return err
		}
	}
	return nil
}

func (t *transaction) staged(prefix string, i int) string {
	return join(t.staging, prefix+strconv.Itoa(i))
}

func (t *transaction) stage(s step, path string) error {
	root := t.tree.root()
	if s.New.Mode.Type() == fs.ModeSymlink {
		target, err := io.ReadAll(t.set.Open(s.New))
		if err != nil {
			return err
		}
		return root.Symlink(string(target), path)
	}
	// As with git, the user's umask applies to an added file.
	file, err := root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, s.resultMode())
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, t.set.Open(s.New)); err == nil && s.Kind == Modified {
		err = errors.Join(file.Chmod(s.resultMode()), file.Sync())
	}
	return errors.Join(err, file.Close())
}

// swap looks again before it moves anything: the user may have saved a file
// since the plan, or two names in the set may be one on this file system.
func (t *transaction) swap(s step, i int) error {
	above, name := split(s.Path)
	parent, err := t.tree.folder(above, t.makeFolder)
	if err != nil {
		return err
	}
	now, err := parent.Lstat(name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if !t.asPlanned(s, now) {
		return conflict(s.Path)
	}
	if now != nil {
		if err := t.move(s.Path, t.staged("old", i)); err != nil {
			return err
		}
		if now.IsDir() {
			t.tree.closeFrom(1)
		}
	}
	if s.New == nil {
		return nil
	}
	return t.move(t.staged("new", i), s.Path)
}

func (t *transaction) asPlanned(s step, now fs.FileInfo) bool {
	switch {
	case now == nil || s.found == nil:
		return now == nil && s.found == nil
	case now.IsDir() && s.found.IsDir():
		empty, _ := holdsOnly(t.tree, s.Path, func(string) bool { return false })
		return empty
	}
	return os.SameFile(now, s.found) && now.Size() == s.found.Size() && now.ModTime().Equal(s.found.ModTime())
}

func (t *transaction) move(from, to string) error {
	root := t.tree.root()
	if err := root.Rename(from, to); err != nil {
		return err
	}
	t.undo = append(t.undo, func() error { return root.Rename(to, from) })
	return nil
}

func (t *transaction) makeFolder(parent *folder, path string) error {
	_, name := split(path)
	if err := parent.Mkdir(name, 0o777); err != nil {
		return err
	}
	t.undo = append(t.undo, func() error { return t.tree.root().Remove(path) })
	return nil
}

// removeEmptyParents tidies up as git does, since a change set has no entries for folders.
func (t *transaction) removeEmptyParents(path string) {
	for path, _ = split(path); path != ""; path, _ = split(path) {
		_, err := t.tree.folder(path, nil)
		t.tree.closeFrom(1)
		if err != nil || t.tree.root().Remove(path) != nil {
			return
		}
	}
}
