package cow

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A diskQuarantine keeps every file found at start while any name is damaged or of a newer
// format, since there is no telling which of them that disk needs. DiskStore.mu guards it.
type diskQuarantine struct {
	damaged int
	layers  []*layer // held
	strays  []strayFile
}

// liftQuarantine hands the files to the worker if no damaged name is left. The caller holds mu.
func (s *DiskStore) liftQuarantine() {
	if s.quarantine.damaged > 0 {
		return
	}
	for _, name := range s.quarantine.strays {
		s.schedule(name)
	}
	for _, l := range s.quarantine.layers {
		s.schedule(unmappedClusters{l})
		s.release(l)
	}
	s.quarantine = diskQuarantine{}
}

// unmappedClusters are the clusters in a loaded layer's file that never reached its map.
type unmappedClusters struct{ *layer }

func (c unmappedClusters) run(*DiskStore) error {
	if c.gone {
		return nil
	}
	return c.freeUnmapped()
}

// A diskLoader rebuilds the tree of layers from the names. Nothing else uses the store meanwhile.
type diskLoader struct {
	store  *DiskStore
	layers map[uint64]*layer // nil while its ancestors load
	used   map[string]bool   // file names
}

func (s *DiskStore) load() error {
	files, err := s.folder.list()
	if err != nil {
		return err
	}
	s.folder.changes.Add(1) // the last owner may have died before it synced
	ld := diskLoader{s, map[uint64]*layer{}, map[string]bool{}}
	for _, suffix := range []string{recordSuffix, draftSuffix} {
		for _, file := range files {
			if name, ok := strings.CutSuffix(file, suffix); ok && validDiskName.MatchString(name) {
				if err := ld.loadName(name, suffix); err != nil {
					return err
				}
			}
		}
	}
	for _, file := range files {
		name, temporary := strings.CutSuffix(file, tempSuffix)
		if temporary && (isLayerFile(name) || filepath.Ext(name) == recordSuffix) {
			// Not left to the worker, because the next flush may want the same name.
			if err := s.folder.removeIfPresent(file); err != nil {
				return err
			}
		} else if isLayerFile(file) && !ld.used[file] {
			s.quarantine.strays = append(s.quarantine.strays, strayFile(file))
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.names {
		if n.damage != nil {
			s.quarantine.damaged++
		} else if n.draft {
			s.schedule(n)
		}
	}
	s.liftQuarantine()
	return nil
}

// loadName returns an error only if the fault is not that one disk's.
func (ld *diskLoader) loadName(name, suffix string) error {
	s, file := ld.store, name+suffix
	n := &diskName{name: name, draft: suffix == draftSuffix}
	var record diskRecord
	data, err := s.folder.readFile(file, maxRecordSize)
	if err == nil {
		record, err = decodeDiskRecord(file, data)
	}
	// A draft is void once the record exists, or if a crash cut it short.
	if n.draft && (s.names[name] != nil || fault.CodeOf(err) == fault.Corrupt) {
		return s.folder.removeIfPresent(file)
	}
	var head *layer
	if err == nil {
		head, err = ld.loadLayer(record.head)
	}
	if fault.CodeOf(err) == fault.Exhausted {
		return fmt.Errorf("load the disk %q: %w", name, err)
	}
	n.size, n.damage, n.recorded, n.parked = record.size, err, head.hold(), head.hold()
	s.names[name] = n
	return nil
}

func (ld *diskLoader) loadLayer(id uint64) (*layer, error) {
	if id == 0 {
		return nil, nil
	}
	s, name := ld.store, layerFileName(id, mapSuffix)
	if l, seen := ld.layers[id]; l != nil {
		return l, nil
	} else if seen {
		return nil, damagedDiskFile(name, "is its own ancestor")
	}
	ld.layers[id] = nil
	defer func() {
		if ld.layers[id] == nil {
			delete(ld.layers, id)
		}
	}()

	data, err := s.folder.readFile(name, maxMapSize)
	if err != nil {
		return nil, missingIsDamage(name, err)
	}
	header, chunks, err := decodeLayerMap(name, data)
	if err != nil {
		return nil, err
	}
	parent, err := ld.loadLayer(header.parent)
	if err != nil {
		return nil, err
	}
	file := &layerFile{pool: &s.files, id: header.file}
	if header.id != id || ld.used[file.name()] {
		return nil, damagedDiskFile(name, "belongs to another layer")
	}
	if err := checkLayerLength(file, chunks); err != nil {
		return nil, err
	}

	// It counts as changed, because what was just read may be only in the host's cache.
	l := newLayer(id, file, parent)
	l.chunks, l.frozen, l.stored = chunks, true, true
	l.mapEntries = header.entries
	l.appendable = int64(len(data)) == layerHeaderSize+header.entries*mapEntrySize
	ld.layers[id], ld.used[name], ld.used[file.name()] = l, true, true
	s.quarantine.layers = append(s.quarantine.layers, l.hold())
	return l, nil
}

func checkLayerLength(file *layerFile, chunks map[int64]*chunkMap) error {
	size, _, err := file.usage()
	if err != nil {
		return missingIsDamage(file.name(), err)
	}
	for chunk, m := range chunks {
		present := min(max(size/clusterSize-chunk*chunkClusters, 0), chunkClusters)
		if !m.data.without(clusterRange(0, present)).empty() {
			return damagedDiskFile(file.name(), "is truncated")
		}
	}
	return nil
}

func missingIsDamage(name string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return damagedDiskFile(name, "is missing")
	}
	return err
}
