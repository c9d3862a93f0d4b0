package snapshot

import (
	"fmt"
	"os"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Snapshot is a stored snapshot opened for reading. It stays whole until it is closed, even if it
// is removed or replaced meanwhile. It is safe for concurrent use.
type Snapshot struct {
	store    *Store
	entry    *entry
	manifest *manifest

	// Guarded by Store.mu. The packs stay pinned while there are users; being open counts as one.
	users  int
	closed bool
}

// Get opens a snapshot. Close it, or its space is never freed.
func (s *Store) Get(key Key) (*Snapshot, error) {
	e, file, err := s.pinEntry(key)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	n := &Snapshot{store: s, entry: e, users: 1}
	n.manifest, err = readManifest(file, manifestMagic)
	if err == nil && !slices.EqualFunc(n.manifest.packs, e.packs, func(id packID, p *pack) bool { return id == p.id }) {
		err = corrupt("its manifest was changed while the store was open")
	}
	if err != nil {
		n.Close()
		return nil, e.readError(err)
	}
	return n, nil
}

func (s *Store) pinEntry(key Key) (*entry, *os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, err := s.findLocked(key)
	if err != nil {
		return nil, nil, err
	}
	if e.Err != nil {
		return nil, nil, e.readError(e.Err)
	}
	file, err := os.Open(s.folder.path(key.fileName()))
	if err != nil {
		return nil, nil, e.readError(err)
	}
	pinLocked(e.packs...)
	return e, file, nil
}

func (e *entry) readError(err error) error {
	return fmt.Errorf("read %s %q: %w", e.Namespace, e.Name, err)
}

// Close ends the use of the snapshot. Reads that have begun finish; later ones fail.
func (n *Snapshot) Close() error {
	n.store.mu.Lock()
	wasClosed := n.closed
	n.closed = true
	n.store.mu.Unlock()
	if wasClosed {
		return nil
	}
	return n.release()
}

// use keeps the snapshot's packs pinned until done is called.
func (n *Snapshot) use() (done func(), err error) {
	n.store.mu.Lock()
	defer n.store.mu.Unlock()
	if n.closed {
		return nil, errClosed
	}
	n.users++
	return func() { _ = n.release() }, nil // Collect reports a pack that cannot be deleted
}

func (n *Snapshot) release() error {
	n.store.mu.Lock()
	n.users--
	last := n.users == 0
	n.store.mu.Unlock()
	if !last {
		return nil
	}
	return n.store.unpin(n.entry.packs...)
}

// Info describes the snapshot.
func (n *Snapshot) Info() Info { return n.entry.Info }

// Blob returns a copy of a blob, or nil if there is none of that name.
func (n *Snapshot) Blob(name string) []byte { return slices.Clone(n.manifest.blobs[name]) }

// Streams lists the names of the streams, in order.
func (n *Snapshot) Streams() []string { return sortedNames(n.manifest.streams) }

func (n *Snapshot) layout(stream string) (layout, error) {
	l, ok := n.manifest.streams[stream]
	if !ok {
		return l, fault.New(fault.NotFound, "%s %q has no stream named %q", n.entry.Namespace, n.entry.Name, stream)
	}
	return l, nil
}
