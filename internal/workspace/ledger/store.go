package ledger

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

const (
	formatVersion = 1
	bookName      = "ledger.json"
)

// A Store keeps LINE/FOLDER/ledger.json in Dir, and beside it the contents that it refers to, named by their hashes.
type Store struct {
	Dir string

	mu    sync.Mutex
	locks map[string]*semaphore.Weighted // by line
}

func (s *Store) lock(line string) *semaphore.Weighted {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.locks == nil {
		s.locks = map[string]*semaphore.Weighted{}
	}
	if s.locks[line] == nil {
		s.locks[line] = semaphore.NewWeighted(1)
	}
	return s.locks[line]
}

// Open returns a folder's ledger for the sandbox that has the lineage and id. It waits for the line's other callers.
func (s *Store) Open(ctx context.Context, lineage Lineage, id, folder string) (*Ledger, error) {
	line := lineage.LineOf(id)
	lock := s.lock(line)
	if lock.Acquire(ctx, 1) != nil {
		return nil, fault.Cause(ctx)
	}
	l := &Ledger{
		dir:  filepath.Join(s.Dir, line, fmt.Sprintf("%x", sha256.Sum256([]byte(folder)))),
		past: lineage.past(id), versions: map[*workspace.File]version{}, Close: func() { lock.Release(1) },
	}
	if err := l.read(); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Forget deletes the ledgers of a line, if it has any and inUse says that its last sandbox is gone.
func (s *Store) Forget(line string, inUse func() bool) error {
	s.mu.Lock()
	_, opened := s.locks[line]
	s.mu.Unlock()
	dir := filepath.Join(s.Dir, line)
	if _, err := os.Stat(dir); !opened && err != nil || inUse() {
		return nil //nolint:nilerr // There is nothing to delete.
	}
	s.mu.Lock()
	delete(s.locks, line)
	s.mu.Unlock()
	return os.RemoveAll(dir)
}

// Lines lists the lines that have ledgers.
func (s *Store) Lines() (lines []string) {
	children, _ := os.ReadDir(s.Dir) // it is made with the first
	for _, child := range children {
		lines = append(lines, child.Name())
	}
	return lines
}

func (l *Ledger) read() error {
	path := filepath.Join(l.dir, bookName)
	data, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	switch err := json.Unmarshal(data, &l.book); {
	case l.Version > formatVersion:
		return fault.New(fault.Incompatible,
			"%s has version %d, and this kosa8 reads up to version %d: upgrade kosa8", path, l.Version, formatVersion)
	case err != nil:
		return fault.New(
			fault.Corrupt,
			"%s is damaged (%w); delete it, and apply forgets what it wrote before",
			path,
			err,
		)
	}
	return nil
}

// write also deletes the contents that the book no longer refers to.
func (l *Ledger) write() error {
	l.Version = formatVersion
	data, err := json.Marshal(l.book)
	if err != nil {
		return err
	}
	if err := errors.Join(
		os.MkdirAll(l.dir, 0o700),
		atomicfile.Write(filepath.Join(l.dir, bookName), data),
	); err != nil {
		return err
	}
	needed := map[string]bool{bookName: true}
	for _, a := range l.Applies {
		for _, e := range a.Entries {
			needed[e.To.Hash] = true
		}
	}
	children, err := os.ReadDir(l.dir)
	for _, child := range children {
		if !needed[child.Name()] {
			err = errors.Join(err, os.Remove(filepath.Join(l.dir, child.Name())))
		}
	}
	return err
}

// store does not wait for the disk, since stored checks what it finds.
func (l *Ledger) store(v version, f *workspace.File) error {
	if f == nil {
		return nil
	}
	if err := os.MkdirAll(l.dir, 0o700); err != nil {
		return err
	}
	file, err := atomicfile.Create(filepath.Join(l.dir, v.Hash))
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := io.Copy(file, f.Open()); err != nil {
		return err
	}
	return file.CommitNoSync()
}

// stored reports false for contents that a power cut has lost.
func (l *Ledger) stored(v version) (_ *workspace.File, ok bool) {
	if v == (version{}) {
		return nil, true
	}
	f := workspace.FileAt(fs.FileMode(v.Mode), v.Size, closedFile(filepath.Join(l.dir, filepath.Base(v.Hash))))
	if hash, err := patch.Hash(f); err != nil || hash != v.Hash {
		return nil, false
	}
	l.versions[f] = v
	return f, true
}

// A closedFile holds no descriptor between reads, as a set may have more files than a process can open.
type closedFile string

func (path closedFile) ReadAt(p []byte, offset int64) (int, error) {
	file, err := os.Open(string(path))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.ReadAt(p, offset)
}
