package snapshot

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
)

// Store is a folder of snapshots that share their pages. It is safe for concurrent use.
type Store struct {
	folder     folder
	lock       *lockfile.Lock
	packPages  uint32              // a save starts another pack after this many
	saving     *semaphore.Weighted // locks whose wait can be cancelled
	collecting *semaphore.Weighted
	index      pageIndex

	mu      sync.Mutex
	entries map[Key]*entry
	packs   map[packID]*pack
	newer   int // entries in a newer format, which might need any pack
	closed  bool
}

// Info describes a stored snapshot.
type Info struct {
	Key
	Created time.Time
	// Size is the bytes in its blobs and in those of its pages that are not zero.
	Size int64
	// Stored is the bytes that saving it added to the store.
	Stored int64
	// Err is set if it is damaged or in a newer format. It can then only be removed or replaced.
	Err error
}

// entry is what stays in memory of a manifest. It never changes.
type entry struct {
	Info
	packs []*pack
}

var errClosed = fault.New(fault.WrongState, "the snapshot or its store is closed")

// Open opens or creates the store in dir, and clears away what a crash left there.
// Only one Store can have a folder open.
func Open(dir string) (*Store, error) {
	s := &Store{
		folder: folder{dir: dir}, packPages: maxPackPages, index: pageIndex{limit: maxIndexPages},
		saving: semaphore.NewWeighted(1), collecting: semaphore.NewWeighted(1),
		entries: map[Key]*entry{}, packs: map[packID]*pack{},
	}
	err := os.MkdirAll(dir, 0o700)
	if err != nil {
		return nil, err
	}
	if s.lock, err = lockfile.TryAcquire(dir); errors.Is(err, lockfile.ErrLocked) {
		return nil, fault.New(fault.Unavailable,
			"the snapshot store %s is in use: stop the kosa8 that has it open", dir)
	} else if err != nil {
		return nil, err
	}
	if err := s.scan(); err != nil {
		s.Close()
		return nil, fmt.Errorf("open the snapshot store: %w", err)
	}
	return s, nil
}

func (s *Store) scan() error {
	if err := atomicfile.Clean(s.folder.dir); err != nil {
		return err
	}
	files, err := os.ReadDir(s.folder.dir)
	if err != nil {
		return err
	}
	for _, f := range files {
		if id, ok := parsePackName(f.Name()); ok {
			s.addPackLocked(id).suspect = true
		}
	}
	for _, f := range files {
		key, ok := parseFileName(f.Name())
		if !ok {
			continue
		}
		stat, err := f.Info()
		if err != nil {
			return err
		}
		switch m, err := s.readManifest(key); fault.CodeOf(err) {
		case "":
			s.setLocked(key, s.newEntryLocked(key, m, stat.Size()))
		case fault.Corrupt, fault.Incompatible:
			s.setLocked(key, &entry{Info: Info{Key: key, Created: stat.ModTime(), Stored: stat.Size(), Err: err}})
		default:
			return err
		}
	}
	return s.sweep()
}

func (s *Store) readManifest(key Key) (*manifest, error) {
	f, err := os.Open(s.folder.path(key.fileName()))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readManifest(f, manifestMagic)
}

func (s *Store) newEntryLocked(key Key, m *manifest, fileSize int64) *entry {
	e := &entry{Info: Info{Key: key, Created: m.created, Size: m.logicalSize(), Stored: m.added + fileSize}}
	for _, id := range m.packs {
		if p := s.packs[id]; p != nil {
			e.packs = append(e.packs, p)
		} else {
			e.Err = corrupt("%s is missing", id.fileName())
		}
	}
	return e
}

// setLocked gives key a new entry, or none. It returns the old entry's packs pinned: they must
// stay whole until the change is durable.
func (s *Store) setLocked(key Key, e *entry) (released []*pack) {
	if old := s.entries[key]; old != nil {
		s.countLocked(old, -1)
		released = old.packs
		pinLocked(released...)
		for _, p := range released {
			p.suspect = true
		}
		delete(s.entries, key)
	}
	if e != nil {
		s.countLocked(e, 1)
		s.entries[key] = e
	}
	return released
}

func (s *Store) countLocked(e *entry, delta int) {
	for _, p := range e.packs {
		p.refs += delta
	}
	if fault.CodeOf(e.Err) == fault.Incompatible {
		s.newer += delta
	}
}

func (s *Store) allPacks() []*pack {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.packs))
}

// Close lets the folder be opened again. No other call may be running.
func (s *Store) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	return s.lock.Close()
}

// List describes the snapshots in a namespace, oldest first.
func (s *Store) List(space Namespace) []Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []Info
	for key, e := range s.entries {
		if key.Namespace == space {
			list = append(list, e.Info)
		}
	}
	slices.SortFunc(list, func(a, b Info) int {
		return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name))
	})
	return list
}

// Stat describes one snapshot.
func (s *Store) Stat(key Key) (Info, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, err := s.findLocked(key)
	if err != nil {
		return Info{}, err
	}
	return e.Info, nil
}

func (s *Store) findLocked(key Key) (*entry, error) {
	if s.closed {
		return nil, errClosed
	}
	if e := s.entries[key]; e != nil {
		return e, nil
	}
	return nil, cmp.Or(key.check(), fault.New(fault.NotFound, "there is no %s named %q", key.Namespace, key.Name))
}

// Remove deletes a snapshot, and the packs that nothing else uses. Collect frees the rest.
func (s *Store) Remove(key Key) error {
	released, err := s.unlink(key)
	if err != nil {
		return err
	}
	return errors.Join(s.folder.sync(), s.unpin(released...))
}

func (s *Store) unlink(key Key) (released []*pack, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.findLocked(key); err != nil {
		return nil, err
	}
	if err := s.folder.remove(key.fileName()); err != nil {
		return nil, err
	}
	return s.setLocked(key, nil), nil
}
