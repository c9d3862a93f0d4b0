package workspace

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// madeFolder waits for its mode and time until all it holds has been written.
type madeFolder struct {
	path string
	mode fs.FileMode
	time time.Time
}

// extract writes one entry.
func (u *unpacker) extract(header *tar.Header, contents io.Reader) error {
	if header.Typeflag == tar.TypeXGlobalHeader && !u.fromGuest {
		return nil
	}
	path, err := u.locate(header.Name)
	if err != nil {
		return err
	}
	path = strings.Clone(path) // or it would keep the entry's whole extended header alive
	if err := u.budget.charge(path, header.Size); err != nil {
		return err
	}
	if git := gitPrefix(path); u.fromGuest && git != "" {
		u.skip(git)
		return nil
	}
	if u.baseline != nil {
		u.baseline.token = u.options.tokenOf(header)
	}
	switch header.Typeflag {
	case tar.TypeDir:
		_, err := u.tree.folder(path, func(parent *folder, missing string) error {
			if missing != path {
				return u.makeUnlistedFolder(parent, missing)
			}
			u.folders = append(u.folders, madeFolder{path, u.modeOf(header), header.ModTime})
			return u.makeFolder(parent, path, 0o700)
		})
		return err
	case tar.TypeReg, tar.TypeGNUSparse:
		return u.extractFile(path, header, contents)
	case tar.TypeSymlink:
		return u.extractSymlink(path, header)
	case tar.TypeLink:
		return u.extractHardLink(path, header)
	}
	u.skip(path)
	return nil
}

func (u *unpacker) modeOf(header *tar.Header) fs.FileMode {
	mode := header.FileInfo().Mode()
	if u.fromGuest {
		return mode.Perm()
	}
	return mode &^ fs.ModeType
}

// makeUnlistedFolder makes a folder that has no entry of its own. It counts as one.
func (u *unpacker) makeUnlistedFolder(parent *folder, path string) error {
	if err := u.budget.charge(path); err != nil {
		return err
	}
	return u.makeFolder(parent, path, 0o755)
}

func (u *unpacker) makeFolder(parent *folder, path string, mode fs.FileMode) error {
	_, name := split(path)
	if err := parent.Mkdir(name, mode); err != nil {
		return err
	}
	return u.chown(parent, name)
}

func (u *unpacker) chown(parent *folder, name string) error {
	if owner := u.options.Owner; owner != nil {
		return parent.Lchown(name, owner.UID, owner.GID)
	}
	return nil
}

func (u *unpacker) finishFolders() error {
	for _, made := range slices.Backward(u.folders) {
		above, name := split(made.path)
		parent, err := u.tree.folder(above, nil)
		if err != nil {
			return err
		}
		if err := errors.Join(parent.setTime(name, made.time), parent.Chmod(name, made.mode)); err != nil {
			return err
		}
	}
	return nil
}

// place makes path with create, which must fail if its name is taken. What is
// there is replaced, never written through, and only once the new one is whole.
func (u *unpacker) place(path string, create func(parent *folder, name string) error) (err error) {
	above, name := split(path)
	parent, err := u.tree.folder(above, u.makeUnlistedFolder)
	if err != nil {
		return err
	}
	defer func() {
		if u.fromGuest && err == nil {
			err = u.notePlaced(parent, path)
		}
	}()
	if name != "" {
		if err = create(parent, name); !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if info, err := parent.Lstat("./" + name); err == nil && info.IsDir() {
		return fault.New(fault.Invalid, "./%s is a folder, so a file cannot be copied over it", path)
	} else if err == nil && cmp.Or(u.placedAs(info), path) != path {
		return fault.New(fault.Conflict, "%q and %q are one name on this file system, which ignores case or accents: "+
			"rename one in the sandbox, or copy it by itself", u.placedAs(info), path)
	}
	temporary := temporaryName()
	// Also after a success: renaming a hard link over its twin leaves both.
	defer func() { _ = parent.Remove(temporary) }()
	if err := create(parent, temporary); err != nil {
		return err
	}
	return parent.Rename(temporary, name)
}

// placedAs returns the path under which the stream has written a file. Its inode tells which names are one, by
// whatever rules the file system has.
func (u *unpacker) placedAs(info fs.FileInfo) string {
	id, _ := inodeOf(info)
	return u.placed[id]
}

func (u *unpacker) notePlaced(parent *folder, path string) error {
	_, name := split(path)
	info, err := parent.Lstat(name)
	if err == nil {
		id, _ := inodeOf(info)
		u.placed[id] = path
	}
	return err
}

func (u *unpacker) extractFile(path string, header *tar.Header, contents io.Reader) error {
	u.files[path] = true
	err := u.place(path, func(parent *folder, name string) error {
		file, err := parent.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{file}, u.baseline.tee(path, contents), u.buffer)
		if err == nil {
			// The owner goes first, as changing it clears set-id bits.
			err = errors.Join(u.chown(parent, name), file.Chmod(u.modeOf(header)))
		}
		if err = errors.Join(err, file.Close()); err != nil {
			return errors.Join(err, parent.Remove(name))
		}
		return parent.setTime(name, header.ModTime)
	})
	if err != nil {
		return err
	}
	return u.baseline.addTeed(path)
}

func (u *unpacker) extractSymlink(path string, header *tar.Header) error {
	delete(u.files, path)
	err := u.place(path, func(parent *folder, name string) error {
		if err := parent.Symlink(header.Linkname, name); err != nil {
			return err
		}
		return errors.Join(u.chown(parent, name), parent.setTime(name, header.ModTime))
	})
	if err != nil {
		return err
	}
	return u.baseline.addFromDisk(path)
}

func (u *unpacker) extractHardLink(path string, header *tar.Header) error {
	target, err := u.locate(header.Linkname)
	if err != nil {
		return err
	}
	if u.fromGuest && gitPrefix(target) != "" {
		u.skip(path) // its contents came with an entry that was left out
		return nil
	}
	// Under another spelling, a later entry may have put a symlink in the file's place.
	root := u.tree.root()
	if info, err := root.Lstat(target); !u.files[target] || err != nil || !info.Mode().IsRegular() {
		return fault.New(fault.Forbidden,
			"%q is a hard link to %q, which is not a file that was copied with it", path, target)
	}
	u.files[path] = true
	above, _ := split(path)
	link := func(_ *folder, name string) error { return root.Link(target, join(above, name)) }
	if err := u.place(path, link); err != nil {
		return err
	}
	return u.baseline.addFromDisk(path)
}
