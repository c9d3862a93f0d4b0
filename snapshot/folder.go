package snapshot

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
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
