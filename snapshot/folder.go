package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// folder makes every change to a store's files.
type folder struct {
	dir string
	// before is called ahead of each change, and can fail it. Tests crash and fill the disk there.
	before func(change string) error
}

func (d *folder) path(name string) string { return filepath.Join(d.dir, name) }

func (d *folder) do(change string, f func() error) error {
	if d.before != nil {
		if err := d.before(change); err != nil {
			return err
		}
	}
	return f()
}

func (d *folder) sync() error {
	return d.do("sync", func() error { return atomicfile.SyncDir(d.dir) })
}

func (d *folder) remove(name string) error {
	err := d.do("remove", func() error { return os.Remove(d.path(name)) })
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// lock keeps other stores out until the returned file is closed or the process ends.
func (d *folder) lock() (*os.File, error) {
	f, err := os.Open(d.dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		f.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, fault.New(fault.Unavailable, "the snapshot store %s is in use: stop the kosa8 that has it open", d.dir)
		}
		return nil, os.NewSyscallError("flock", err)
	}
	return f, nil
}

// draft is a file that has no name in the store until it is published.
type draft struct {
	folder *folder
	file   *atomicfile.File
	size   int64
}

func (d *folder) create(name string) (*draft, error) {
	f := &draft{folder: d}
	return f, d.do("create", func() (err error) {
		f.file, err = atomicfile.Create(d.path(name))
		return err
	})
}

func (f *draft) write(b []byte) error {
	return f.folder.do("write", func() error {
		n, err := f.file.Write(b)
		f.size += int64(n)
		return err
	})
}

func (f *draft) sync() error    { return f.folder.do("sync", f.file.Sync) }
func (f *draft) publish() error { return f.folder.do("rename", f.file.CommitNoSync) }

// discard does nothing once the draft is published. What it fails to delete, the next Open does.
func (f *draft) discard() { _ = f.file.Close() }
