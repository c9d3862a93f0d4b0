package cow

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
)

// An osFolder is a real folder, locked for as long as it is open.
type osFolder struct {
	path string
	dir  *os.File
	lock *lockfile.Lock
}

func openOSFolder(path string) (*osFolder, error) {
	if path == "" {
		return nil, fault.New(fault.Invalid, "the disk store needs a folder")
	}
	f := new(osFolder)
	var err error
	if f.path, err = filepath.Abs(path); err == nil {
		err = makeDurableFolder(f.path)
	}
	if err == nil {
		f.lock, err = lockfile.TryAcquire(filepath.Join(f.path, "lock"))
	}
	if errors.Is(err, lockfile.ErrLocked) {
		return nil, fault.New(fault.WrongState,
			"the disk store %s is in use; stop the process that has it, or choose another folder", path)
	} else if err != nil {
		return nil, fmt.Errorf("open the disk store: %w", err)
	}
	if f.dir, err = os.Open(f.path); err != nil {
		return nil, errors.Join(fmt.Errorf("open the disk store: %w", err), f.lock.Close())
	}
	return f, nil
}

// makeDurableFolder syncs the parent of each folder that it creates.
func makeDurableFolder(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := makeDurableFolder(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	parent, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer parent.Close()
	return syncOSFolder(parent)
}

func syncOSFolder(dir *os.File) error {
	// Some network and shared file systems cannot sync a folder.
	if err := dir.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

func (f *osFolder) open(name string, create bool) (hostFile, error) {
	flags := os.O_RDWR
	if create {
		flags |= os.O_CREATE | os.O_TRUNC
	}
	file, err := os.OpenFile(filepath.Join(f.path, name), flags, 0o600)
	if err != nil {
		return nil, err
	}
	return osFile{file}, nil
}

func (f *osFolder) rename(from, to string) error {
	return os.Rename(filepath.Join(f.path, from), filepath.Join(f.path, to))
}

func (f *osFolder) remove(name string) error { return os.Remove(filepath.Join(f.path, name)) }

func (f *osFolder) list() ([]string, error) {
	entries, err := os.ReadDir(f.path)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

func (f *osFolder) sync() error { return syncOSFolder(f.dir) }

func (f *osFolder) close() error { return errors.Join(f.lock.Close(), f.dir.Close()) }

type osFile struct{ *os.File }

func (f osFile) usage() (size, allocated int64, err error) {
	var stat syscall.Stat_t
	err = f.call("stat", func(fd int) error { return syscall.Fstat(fd, &stat) })
	return stat.Size, stat.Blocks * 512, err
}

// call makes a system call that package os does not offer.
func (f osFile) call(op string, do func(fd int) error) error {
	for {
		if err := do(int(f.Fd())); err == nil {
			return nil
		} else if !errors.Is(err, syscall.EINTR) {
			return &os.PathError{Op: op, Path: f.Name(), Err: err}
		}
	}
}
