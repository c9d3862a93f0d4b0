package cow

import (
	"fmt"
	"maps"
	"slices"
	"sync"
)

// A layer holds what one disk wrote between two forks. Layers form a tree, and a disk is the
// chain from its head to the root.
//
//	writable --Fork, Close--> frozen --no hold, no child---> gone (deleted)
//	                                 --no hold, one child--> gone (merged into that child)
//
// Only its disk changes a writable layer, and only the background worker a frozen one.
type layer struct {
	id    uint64
	depth uint64 // greater than every ancestor's

	// saving is held while the layer's map file is written.
	saving sync.Mutex
	// Guarded by saving.
	mapEntries int64 // how many the map file has
	appendable bool  // the map file ends where mapEntries says
	lost       error // the host may have dropped data that was not yet synced

	// Guarded by DiskStore.mu.
	parent   *layer
	children map[*layer]struct{}
	holds    int // disks, names and flushes whose head this is
	file     *layerFile
	chunks   map[int64]*chunkMap
	unsaved  map[int64]struct{} // chunks that differ from the map file
	growth   int64              // clusters gained since the parent was last trimmed
	changes  uint64             // counts writes and discards
	saved    uint64             // changes, as of the last complete save
	frozen   bool
	stored   bool // it has a durable map file, and so has every ancestor
	gone     bool
}

// newLayer links a layer into the tree. The caller holds DiskStore.mu.
func newLayer(id uint64, file *layerFile, parent *layer) *layer {
	l := &layer{
		id: id, depth: 1, file: file, parent: parent, changes: 1,
		children: map[*layer]struct{}{}, chunks: map[int64]*chunkMap{}, unsaved: map[int64]struct{}{},
	}
	if parent != nil {
		l.depth = parent.depth + 1
		parent.children[l] = struct{}{}
	}
	return l
}

// storedID returns the id that files use for l, which may be nil.
func (l *layer) storedID() uint64 {
	if l == nil {
		return 0
	}
	return l.id
}

// hold keeps the contents of l, which may be nil, until release. The caller holds DiskStore.mu.
func (l *layer) hold() *layer {
	if l != nil {
		l.holds++
	}
	return l
}

// release undoes hold. The caller holds mu.
func (s *DiskStore) release(l *layer) {
	if l != nil {
		l.holds--
		s.scheduleCleanup(l)
	}
}

func (s *DiskStore) lockAndRelease(l *layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release(l)
}

// mark records a write or a discard. The caller holds DiskStore.mu.
func (l *layer) mark(chunk int64, change chunkMap) {
	m := l.chunks[chunk]
	if m == nil {
		m = new(chunkMap)
		l.chunks[chunk] = m
	}
	if next := change.over(*m); next != *m {
		l.growth += change.covered().without(m.covered()).count()
		*m = next
		l.unsaved[chunk] = struct{}{}
		l.changes++
	}
}

// saveChain makes head and its ancestors durable. The caller holds head, or is the background worker.
func (s *DiskStore) saveChain(head *layer) error {
	var chain []*layer
	s.mu.Lock()
	for l := head; l != nil && l.saved != l.changes; l = l.parent {
		chain = append(chain, l)
	}
	s.mu.Unlock()
	// Oldest first, so that a saved layer always has saved ancestors.
	for _, l := range slices.Backward(chain) {
		if err := s.saveLayer(l); err != nil {
			return fmt.Errorf("flush the disk: %w", err)
		}
	}
	return nil
}

// saveLayer notes the map, syncs the data, and only then stores the map: a stored map must never
// name a cluster that power loss could take away.
func (s *DiskStore) saveLayer(l *layer) error {
	l.saving.Lock()
	defer l.saving.Unlock()

	s.mu.Lock()
	if l.gone || l.saved == l.changes {
		s.mu.Unlock()
		return nil
	}
	header := layerHeader{id: l.id, parent: l.parent.storedID(), file: l.file.id}
	changes, unsaved := l.changes, l.unsaved
	l.unsaved = map[int64]struct{}{}
	rewrite := !l.appendable || l.mapEntries > 2*int64(len(l.chunks))+spareMapEntries
	changed := maps.Keys(unsaved)
	if rewrite {
		changed = maps.Keys(l.chunks)
	}
	var entries []byte
	for chunk := range changed {
		entries = appendMapEntry(entries, chunk, l.chunks[chunk])
	}
	s.mu.Unlock()

	err := l.syncData()
	switch {
	case err != nil:
	case rewrite:
		if err = s.replaceMap(l, header, entries); err == nil {
			err = s.folder.syncEntries()
		}
	case len(entries) > 0:
		err = s.appendToMap(l, header, entries)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		l.appendable = false
		maps.Copy(l.unsaved, unsaved)
		return err
	}
	l.saved, l.stored = changes, true
	if len(entries) > 0 && !l.frozen {
		s.scheduleCleanup(l.parent)
	}
	return nil
}

// spareMapEntries is how far a map file may outgrow twice its live entries before it is rewritten.
const spareMapEntries = 512

// syncData remembers a failed sync, because the host reports one once and then drops the data:
// a later flush would seem to succeed. The caller holds saving.
func (l *layer) syncData() error {
	if l.lost != nil {
		return l.lost
	}
	lost, err := l.file.sync()
	if lost {
		l.lost = err
	}
	return err
}

// replaceMap swaps in a new map file, which is durable once the folder is synced. The caller holds l.saving.
func (s *DiskStore) replaceMap(l *layer, header layerHeader, entries []byte) error {
	header.entries = int64(len(entries) / mapEntrySize)
	if err := s.folder.replace(layerFileName(l.id, mapSuffix), append(header.encode(), entries...)); err != nil {
		return err
	}
	l.mapEntries, l.appendable = header.entries, true
	return nil
}

// appendToMap adds entries to the map file. The caller holds l.saving.
func (s *DiskStore) appendToMap(l *layer, header layerHeader, entries []byte) error {
	f, err := s.folder.open(layerFileName(l.id, mapSuffix), false)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.WriteAt(entries, layerHeaderSize+l.mapEntries*mapEntrySize); err != nil {
		return err
	}
	if err := f.sync(); err != nil {
		return err
	}
	// The count only tells damage from an interrupted append, so it needs no sync of its own.
	l.mapEntries += int64(len(entries) / mapEntrySize)
	header.entries = l.mapEntries
	_, err = f.WriteAt(header.encode(), 0)
	return err
}
