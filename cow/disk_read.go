package cow

import (
	"maps"
	"math/bits"
	"slices"
)

// A route says which clusters of one chunk a disk finds in one file.
type route struct {
	file     *layerFile
	clusters clusterSet
}

// A routeCache remembers, by chunk, the way through a disk's frozen layers,
// so that a read does not walk the chain.
type routeCache struct {
	chunks map[int64][]route
	count  int
	merges uint64 // DiskStore.merges when it was started
}

// maxCachedRoutes keeps a disk's cache near 1 MiB.
const maxCachedRoutes = 8192

// frozenRoutes returns disjoint routes to the data beneath the writable layer. The caller holds store.mu.
func (d *Disk) frozenRoutes(chunk int64) []route {
	cache := &d.routes
	if cache.chunks == nil || cache.merges != d.store.merges || cache.count > maxCachedRoutes {
		*cache = routeCache{chunks: map[int64][]route{}, merges: d.store.merges}
	}
	routes, ok := cache.chunks[chunk]
	if ok {
		return routes
	}
	unknown := clusterRange(0, chunkClusters)
	for l := d.head; l != nil && !unknown.empty(); l = l.parent {
		if m := l.chunks[chunk]; m != nil && l.frozen {
			if found := m.data.and(unknown); !found.empty() {
				routes = append(routes, route{l.file, found})
			}
			unknown = unknown.without(m.covered())
		}
	}
	if d.base != nil {
		routes = append(routes, route{d.base, unknown})
	}
	cache.chunks[chunk] = routes
	cache.count += 1 + len(routes)
	return routes
}

// topChunk returns what the writable layer knows of a chunk, or nil. The caller holds store.mu.
func (d *Disk) topChunk(chunk int64) *chunkMap {
	if d.head == nil || d.head.frozen {
		return nil
	}
	return d.head.chunks[chunk]
}

// A diskRun is a range that one system call can read.
type diskRun struct {
	file       *layerFile // nil for zeros
	start, end int64
}

// read fills p with as few system calls as the layers allow. The caller holds access.
func (d *Disk) read(p []byte, off int64) error {
	if d.closed {
		return errDiskClosed
	}
	var few [8]diskRun
	runs := few[:0]
	for at, end := off, off+int64(len(p)); at < end; at = chunkEnd(at) {
		runs = d.appendRuns(runs, at, min(chunkEnd(at), end))
	}
	var err error
	for _, r := range runs {
		part := p[r.start-off : r.end-off]
		if r.file == nil {
			clear(part)
			continue
		}
		if err == nil {
			err = r.file.read(part, r.start)
		}
		r.file.readers.Done()
	}
	return err
}

// appendRuns adds the runs for a range within one chunk, and counts each among its file's readers.
// The runs stay right after the lock is dropped: the worker changes only clusters that no disk can see.
func (d *Disk) appendRuns(runs []diskRun, start, end int64) []diskRun {
	d.store.mu.Lock()
	defer d.store.mu.Unlock()
	chunk := start / chunkSize
	top, routes := d.topChunk(chunk), d.frozenRoutes(chunk)
	for start < end {
		word := start % chunkSize / clusterSize / 64
		stop := min(chunk*chunkSize+(word+1)*64*clusterSize, end)
		first, last := start/clusterSize%64, (stop-1)/clusterSize%64
		wanted := ^uint64(0) << first & (^uint64(0) >> (63 - last))

		var owners [64]*layerFile
		claim := func(file *layerFile, clusters uint64) {
			for found := clusters & wanted; found != 0; found &= found - 1 {
				owners[bits.TrailingZeros64(found)] = file
			}
			wanted &^= clusters
		}
		if top != nil {
			claim(d.head.file, top.data[word])
			wanted &^= top.zero[word]
		}
		for i := 0; i < len(routes) && wanted != 0; i++ {
			claim(routes[i].file, routes[i].clusters[word])
		}

		for _, file := range owners[first : last+1] {
			next := min(clusterFloor(start)+clusterSize, stop)
			if n := len(runs); n > 0 && runs[n-1].file == file {
				runs[n-1].end = next
			} else {
				runs = append(runs, diskRun{file, start, next})
				if file != nil {
					file.readers.Add(1)
				}
			}
			start = next
		}
	}
	return runs
}

// visibleData returns the clusters of a chunk that may not be zero. The caller holds store.mu.
func (d *Disk) visibleData(chunk int64) clusterSet {
	var set clusterSet
	for _, r := range d.frozenRoutes(chunk) {
		set = set.or(r.clusters)
	}
	if top := d.topChunk(chunk); top != nil {
		set = set.without(top.zero).or(top.data)
	}
	return set
}

// Extents lists, in order, the ranges that may hold data. All other bytes are zero.
// For a disk made by NewOver that is the whole disk.
func (d *Disk) Extents() ([]Extent, error) {
	d.access.RLock()
	defer d.access.RUnlock()
	if d.closed {
		return nil, errDiskClosed
	}
	if d.base != nil {
		return []Extent{{Offset: 0, Length: d.size}}, nil
	}
	s := d.store
	touched := map[int64]*chunkMap{}
	s.mu.Lock()
	for l := d.head; l != nil; l = l.parent {
		maps.Copy(touched, l.chunks)
	}
	s.mu.Unlock()

	var extents []Extent
	for _, chunk := range slices.Sorted(maps.Keys(touched)) {
		s.mu.Lock()
		set := d.visibleData(chunk)
		s.mu.Unlock()
		extents = set.appendExtents(extents, chunk)
	}
	// The last cluster may be partial, and a map file does not know the disk's size.
	extents = slices.DeleteFunc(extents, func(e Extent) bool { return e.Offset >= d.size })
	if n := len(extents); n > 0 {
		extents[n-1].Length = min(extents[n-1].Length, d.size-extents[n-1].Offset)
	}
	return extents, nil
}
