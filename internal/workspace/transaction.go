package workspace

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
)

// StagingPrefix starts the name of the folder in which Apply prepares its files.
const StagingPrefix = ".kosa8-staging-"

// transaction writes every new file in a staging folder, and then only renames. What makes way is kept in that folder,
// so each rename can be taken back. If the process is killed, each file is whole, either old or new.
type transaction struct {
	ApplyOptions
	tree    *tree
	staging string
	undo    []func() error
}

// removeLeftovers deletes the staging folders of processes that were killed. The caller holds the folder's lock.
func (t *transaction) removeLeftovers() {
	root := t.tree.root()
	children, _ := fs.ReadDir(root.FS(), ".")
	for _, child := range children {
		if strings.HasPrefix(child.Name(), StagingPrefix) {
			_ = root.RemoveAll(child.Name()) // it is in nobody's way
		}
	}
}

func (t *transaction) run(steps []step) error {
	root := t.tree.root()
	// Where folders cannot be locked, swap still sees another writer's work.
	if lock, err := lockfile.Acquire(root.path); err == nil {
		defer lock.Close()
		t.removeLeftovers()
	}
	t.staging = StagingPrefix + strconv.FormatUint(rand.Uint64(), 36)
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
			if err := cmp.Or(t.stage(s, t.staged("new", i)), t.chown(t.staged("new", i))); err != nil {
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

func (t *transaction) chown(path string) error {
	if t.owner == nil {
		return nil
	}
	return t.tree.root().Lchown(path, t.owner.UID, t.owner.GID)
}

func (t *transaction) staged(prefix string, i int) string {
	return join(t.staging, prefix+strconv.Itoa(i))
}

func (t *transaction) stage(s step, path string) error {
	root := t.tree.root()
	if s.New.Mode.Type() == fs.ModeSymlink {
		target, err := io.ReadAll(s.New.Open())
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
	if _, err = io.Copy(file, s.New.Open()); err == nil && (s.Kind == Modified || t.inGuest) {
		err = file.Chmod(s.resultMode())
	}
	if err == nil && s.Kind == Modified && !t.inGuest {
		err = file.Sync()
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
		return conflict(false, s.Path)
	}
	// A second name keeps the old file, so that the new one can take its place in one step.
	if root := t.tree.root(); now != nil && !now.IsDir() && s.New != nil &&
		root.Link(s.Path, t.staged("old", i)) == nil {
		t.undo = append(t.undo, func() error { return root.Rename(t.staged("old", i), s.Path) })
		return root.Rename(t.staged("new", i), s.Path)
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
	mode := fs.FileMode(0o777)
	if t.inGuest {
		mode = 0o755 // the agent has no umask
	}
	if err := parent.Mkdir(name, mode); err != nil {
		return err
	}
	t.undo = append(t.undo, func() error { return t.tree.root().Remove(path) })
	return t.chown(path)
}

// removeEmptyParents tidies up as git does, since a change set has no entries for folders.
func (t *transaction) removeEmptyParents(path string) {
	for path, _ = split(path); path != "" && gitPrefix(path) == ""; path, _ = split(path) {
		_, err := t.tree.folder(path, nil)
		t.tree.closeFrom(1)
		if err != nil || t.tree.root().Remove(path) != nil {
			return
		}
	}
}
