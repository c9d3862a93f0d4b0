package cow

import (
	"cmp"
	"errors"
	"maps"
	"slices"
)

// Everything in this file runs on the background worker. Nobody else changes a frozen layer's
// chunks, file or parent, so it reads those without a lock.

// scheduleCleanup queues l, which may be nil, if no more than one child needs it. The caller holds mu.
func (s *DiskStore) scheduleCleanup(l *layer) {
	if l != nil && !l.gone && l.holds == 0 && len(l.children) <= 1 {
		s.schedule(l)
	}
}

// run deletes a layer that nothing needs, and merges or trims one that only a child does.
func (l *layer) run(s *DiskStore) error {
	s.mu.Lock()
	if l.gone || l.holds > 0 || len(l.children) > 1 {
		s.mu.Unlock()
		return nil
	}
	var child *layer
	for child = range l.children {
	}
	if child == nil {
		s.retire(l, l.file)
		s.scheduleCleanup(l.parent)
		s.mu.Unlock()
		return nil
	}
	frozen, wanted := child.frozen, s.worthMerging(l, child)
	s.mu.Unlock()
	if !wanted {
		return nil
	}
	// The change of name that let go of l must be durable before l is altered.
	if err := s.folder.syncEntries(); err != nil {
		return err
	}
	if frozen {
		return s.merge(l, child)
	}
	return s.trim(l, child)
}

// worthMerging reports whether lower is still seen only through upper, and upper by anyone. The caller holds mu.
func (s *DiskStore) worthMerging(lower, upper *layer) bool {
	return !s.closed && lower.holds == 0 && (upper.holds > 0 || len(upper.children) > 0)
}

// retire takes l out of the tree, and schedules the deletion of its map and of a data file. The caller holds mu.
func (s *DiskStore) retire(l *layer, unused *layerFile) {
	l.gone, l.chunks = true, nil
	if l.parent != nil {
		delete(l.parent.children, l)
	}
	s.schedule(strayFile(layerFileName(l.id, mapSuffix)))
	s.schedule(unused)
}

// trim frees the clusters of lower that its only child, which is still writable, hides.
func (s *DiskStore) trim(lower, top *layer) error {
	hidden := map[int64]clusterSet{}
	lower.saving.Lock()
	top.saving.Lock()
	s.mu.Lock()
	// What has been flushed may go only when what hides it has been flushed too.
	if lower.holds == 0 {
		for chunk, m := range lower.chunks {
			_, unsaved := top.unsaved[chunk]
			if above := top.chunks[chunk]; above != nil && (!unsaved || !lower.stored) {
				if set := m.data.and(above.covered()); !set.empty() {
					hidden[chunk], m.data = set, m.data.without(set)
				}
			}
		}
	}
	s.mu.Unlock()
	top.saving.Unlock()
	lower.saving.Unlock()
	return lower.file.punch(extentsOfSets(hidden)...)
}

func extentsOfSets(sets map[int64]clusterSet) (extents []Extent) {
	for _, chunk := range slices.Sorted(maps.Keys(sets)) {
		extents = sets[chunk].appendExtents(extents, chunk)
	}
	return extents
}

// merge folds lower into upper, its only child, by copying whichever has less to give into the
// other's file. Either way it writes only clusters that no reader can see in that file.
func (s *DiskStore) merge(lower, upper *layer) error {
	merged := maps.Clone(lower.chunks)
	for chunk, m := range upper.chunks {
		if below := merged[chunk]; below != nil {
			m = new(m.over(*below))
		}
		merged[chunk] = m
	}
	fromLower, fromUpper := map[int64]clusterSet{}, map[int64]clusterSet{}
	var lowerCount, upperCount int64
	for chunk, m := range merged {
		var own clusterSet
		if above := upper.chunks[chunk]; above != nil {
			own = above.data
			fromUpper[chunk] = own
		}
		fromLower[chunk] = m.data.without(own)
		lowerCount += fromLower[chunk].count()
		upperCount += own.count()
	}
	source, target, moving := lower, upper, fromLower
	if upperCount < lowerCount {
		source, target, moving = upper, lower, fromUpper
	}

	done, err := s.copyClusters(lower, upper, source.file, target.file, extentsOfSets(moving))
	if done {
		done, err = s.commitMerge(lower, upper, source.file, target.file, merged)
	}
	if !done {
		return errors.Join(err, target.freeUnmapped())
	}
	if target == lower || s.fillsHoles {
		return upper.freeUnmapped() // what upper had discarded, or the host has filled
	}
	return nil
}

// copyClusters reports false if it failed, or gave up because the merge is no longer wanted.
func (s *DiskStore) copyClusters(lower, upper *layer, from, to *layerFile, extents []Extent) (bool, error) {
	var buffer []byte
	for _, e := range extents {
		for off, end := e.Offset, e.Offset+e.Length; off < end; off += int64(len(buffer)) {
			s.mu.Lock()
			wanted := s.worthMerging(lower, upper)
			s.mu.Unlock()
			if !wanted {
				return false, nil
			}
			n := int(min(end-off, 256<<10))
			buffer = slices.Grow(buffer[:0], n)[:n]
			if err := cmp.Or(s.room.Load().Take(int64(n)), from.read(buffer, off)); err != nil {
				return false, err
			}
			if err := to.write(buffer, off); err != nil {
				return false, err
			}
		}
	}
	return true, nil
}

// commitMerge gives upper the merged contents. It keeps its id, so on disk the merge is the
// replacement of one map file, and no child or name has to change.
func (s *DiskStore) commitMerge(lower, upper *layer, from, to *layerFile, merged map[int64]*chunkMap) (bool, error) {
	lower.saving.Lock()
	stored := lower.stored
	if stored {
		// What was flushed stays flushed. Once upper is stored, no new name can choose lower.
		lower.saving.Unlock()
		if err := s.saveChain(upper); err != nil {
			return false, err
		}
		lower.saving.Lock()
	}
	defer lower.saving.Unlock()
	upper.saving.Lock()
	defer upper.saving.Unlock()

	s.mu.Lock()
	wanted := s.worthMerging(lower, upper)
	s.mu.Unlock()
	if !wanted {
		return false, nil
	}
	if stored {
		if _, err := to.sync(); err != nil {
			return false, err
		}
		var entries []byte
		for chunk, m := range merged {
			entries = appendMapEntry(entries, chunk, m)
		}
		header := layerHeader{id: upper.id, parent: lower.parent.storedID(), file: to.id}
		if err := s.replaceMap(upper, header, entries); err != nil {
			return false, err
		}
	}
	if upper.lost == nil {
		upper.lost = lower.lost
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.retire(lower, from)
	upper.parent, upper.file, upper.chunks = lower.parent, to, merged
	if upper.parent != nil {
		upper.parent.children[upper] = struct{}{}
	}
	s.merges++
	s.scheduleCleanup(upper)
	s.scheduleCleanup(upper.parent)
	return true, nil
}

// A filledLayer is a frozen one whose small holes the host may have filled with zeros.
type filledLayer struct{ *layer }

func (l filledLayer) run(*DiskStore) error {
	if l.gone {
		return nil
	}
	return l.freeUnmapped()
}

// freeUnmapped punches out whatever a frozen layer's file has beyond its map, if that is worth the system calls.
func (l *layer) freeUnmapped() error {
	size, allocated, err := l.file.usage()
	if err != nil {
		return err
	}
	data := map[int64]clusterSet{}
	var mapped int64
	for chunk, m := range l.chunks {
		data[chunk] = m.data
		mapped += m.data.count() * clusterSize
	}
	if allocated <= mapped+mapped/128 { // the file system's own records count as allocated
		return nil
	}
	// The map that drops these clusters must be durable first.
	if err := l.file.pool.folder.syncEntries(); err != nil {
		return err
	}
	var gaps []Extent
	var off int64
	for _, e := range append(extentsOfSets(data), Extent{Offset: clusterCeil(size)}) {
		if e.Offset > off {
			gaps = append(gaps, Extent{Offset: off, Length: e.Offset - off})
		}
		off = e.Offset + e.Length
	}
	return l.file.punch(gaps...)
}
