package cow

import (
	"errors"
	"io"
	"io/fs"
	"sync"
	"sync/atomic"
)

// A hostFolder is all that a store asks of the host. Tests supply one that fails and loses power.
type hostFolder interface {
	open(name string, create bool) (hostFile, error) // create also empties a file that exists
	rename(from, to string) error
	remove(name string) error
	list() ([]string, error)
	sync() error
	close() error
}

type hostFile interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	sync() error
	punch(Extent) error
	usage() (size, allocated int64, err error)
}

// A diskFolder adds whole-file operations to a hostFolder, and syncs it only when needed.
type diskFolder struct {
	hostFolder
	changes atomic.Uint64 // counts replaced files and removed names

	syncing sync.Mutex
	synced  atomic.Uint64 // changes, as of the last sync
}

// syncEntries makes every change counted so far durable.
func (f *diskFolder) syncEntries() error {
	wanted := f.changes.Load()
	if f.synced.Load() >= wanted {
		return nil
	}
	f.syncing.Lock()
	defer f.syncing.Unlock()
	if f.synced.Load() >= wanted {
		return nil
	}
	changes := f.changes.Load()
	if err := f.sync(); err != nil {
		return err
	}
	f.synced.Store(changes)
	return nil
}

func (f *diskFolder) run(*DiskStore) error { return f.syncEntries() }

// writeFile leaves no file if it fails.
func (f *diskFolder) writeFile(name string, data []byte, durable bool) error {
	file, err := f.open(name, true)
	if err != nil {
		return err
	}
	if _, err = file.WriteAt(data, 0); err == nil && durable {
		err = file.sync()
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, f.removeName(name))
	}
	return nil
}

// replace sets a file's contents atomically. They are durable after syncEntries.
func (f *diskFolder) replace(name string, data []byte) error {
	temp := name + tempSuffix
	if err := f.writeFile(temp, data, true); err != nil {
		return err
	}
	if err := f.rename(temp, name); err != nil {
		return errors.Join(err, f.removeIfPresent(temp))
	}
	f.changes.Add(1)
	return nil
}

// readFile returns no more than limit bytes.
func (f *diskFolder) readFile(name string, limit int64) ([]byte, error) {
	file, err := f.open(name, false)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, _, err := file.usage()
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(file, 0, min(size, limit)))
}

// removeName removes a file that may keep layers alive. It stays removed after syncEntries.
func (f *diskFolder) removeName(name string) error {
	defer f.changes.Add(1)
	return f.removeIfPresent(name)
}

func (f *diskFolder) removeIfPresent(name string) error {
	if err := f.remove(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
