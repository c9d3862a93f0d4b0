package records

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
)

// A folder is all that a Store asks of the host. Tests supply one that fails and loses power.
type folder interface {
	list() ([]string, error)
	read(name string) ([]byte, error)
	write(name string, data []byte, durable bool) error
	rename(from, to string) error
	remove(name string) error // one that is absent is no error
	sync() error
}

type osFolder string

func (f osFolder) path(name string) string { return filepath.Join(string(f), name) }

func (f osFolder) list() (names []string, _ error) {
	if err := atomicfile.Clean(string(f)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(f))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

func (f osFolder) read(name string) ([]byte, error) { return os.ReadFile(f.path(name)) }

func (f osFolder) write(name string, data []byte, durable bool) error {
	file, err := os.OpenFile(f.path(name), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.Write(data); err == nil && durable {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, f.remove(name))
	}
	return nil
}

func (f osFolder) rename(from, to string) error { return os.Rename(f.path(from), f.path(to)) }

func (f osFolder) remove(name string) error {
	if err := os.Remove(f.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (f osFolder) sync() error { return atomicfile.SyncDir(string(f)) }
