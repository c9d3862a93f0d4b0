// Package atomicfile replaces files so that readers, and a process that is killed, see the old
// contents or the new and never a mixture. Files get mode 0600. It holds no locks.
package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const tempPrefix = ".atomic-"

// Write replaces path with data, and returns once that would survive a power cut.
func Write(path string, data []byte) error { return write(path, data, (*File).Commit) }

// WriteNoSync replaces path with data. That survives the process being killed, but after
// a power cut the file may be old or empty.
func WriteNoSync(path string, data []byte) error { return write(path, data, (*File).CommitNoSync) }

func write(path string, data []byte, commit func(*File) error) error {
	f, err := Create(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.Write(data); err != nil {
		return err
	}
	return commit(f)
}

// File is a temporary file that takes the place of another when committed.
type File struct {
	*os.File
	target string
	done   bool
}

// Create starts a replacement for path. Defer Close, write, then commit.
func Create(path string) (*File, error) {
	f, err := os.CreateTemp(filepath.Dir(path), tempPrefix+"*")
	if err != nil {
		return nil, err
	}
	return &File{File: f, target: path}, nil
}

// Commit is CommitNoSync that also waits for the contents and the name to reach the disk.
func (f *File) Commit() error {
	if err := f.Sync(); err != nil {
		return err
	}
	if err := f.CommitNoSync(); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(f.target))
}

// CommitNoSync closes the file and moves it into place.
func (f *File) CommitNoSync() error {
	if err := f.File.Close(); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), f.target); err != nil {
		return err
	}
	f.done = true
	return nil
}

// Close discards the file unless it was committed.
func (f *File) Close() error {
	if f.done {
		return nil
	}
	f.done = true
	_ = f.File.Close() // the contents are being thrown away
	return os.Remove(f.Name())
}

// SyncDir waits for the names in dir to reach the disk.
func SyncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	return d.Sync()
}

// Clean removes the temporary files that a killed process left in dir. Nobody may be writing there.
func Clean(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), tempPrefix) {
			continue
		}
		if err := os.Remove(filepath.Join(dir, e.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
