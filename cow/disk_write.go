package cow

// The methods in this file need Disk.access held exclusively.

// trimInterval is how many clusters a layer gains between looks for space to free beneath it.
const trimInterval = 1024

func (d *Disk) write(p []byte, off int64) error {
	if d.closed {
		return errDiskClosed
	}
	for len(p) > 0 {
		n, write := clusterFloor(int64(len(p))), d.writeThrough
		if off%clusterSize != 0 || n == 0 {
			n, write = min(int64(len(p)), clusterSize-off%clusterSize), d.writeWithinCluster
		}
		if err := write(p[:n], off); err != nil {
			return err
		}
		p, off = p[n:], off+n
	}
	return nil
}

// writeWithinCluster copies the rest of the cluster up, unless the writable layer has it already.
func (d *Disk) writeWithinCluster(p []byte, off int64) error {
	if d.owns(off, off+1) {
		return d.writeThrough(p, off)
	}
	start := clusterFloor(off)
	cluster := make([]byte, clusterSize)
	if err := d.read(cluster[:min(clusterSize, d.size-start)], start); err != nil {
		return err
	}
	copy(cluster[off-start:], p)
	return d.writeThrough(cluster, start)
}

// owns reports whether the writable layer has all the clusters of a range, so that writing there takes no room.
func (d *Disk) owns(off, end int64) bool {
	d.store.mu.Lock()
	defer d.store.mu.Unlock()
	for ; off < end; off = chunkEnd(off) {
		top := d.topChunk(off / chunkSize)
		if top == nil || !clustersBetween(off, min(chunkEnd(off), end)).without(top.data).empty() {
			return false
		}
	}
	return true
}

// writeThrough writes to the layer's file, and only then maps the clusters,
// so that neither a failure nor a concurrent flush exposes one that was never written.
func (d *Disk) writeThrough(p []byte, off int64) error {
	end := off + int64(len(p))
	if err := d.store.room.Load().Take(end - off); err != nil && !d.owns(off, end) {
		return err
	}
	top, err := d.writableLayer()
	if err != nil {
		return err
	}
	err = top.file.write(p, off)

	s := d.store
	s.mu.Lock()
	defer s.mu.Unlock()
	top.changes++
	if err != nil {
		return err
	}
	for ; off < end; off = chunkEnd(off) {
		top.mark(off/chunkSize, chunkMap{data: clustersBetween(off, min(chunkEnd(off), end))})
	}
	if top.growth >= trimInterval {
		top.growth = 0
		s.scheduleCleanup(top.parent)
	}
	return nil
}

func (d *Disk) zeroWithinCluster(start, end int64) error {
	if start == end {
		return nil
	}
	d.store.mu.Lock()
	visible := d.visibleData(start / chunkSize)
	d.store.mu.Unlock()
	if !visible.has(start) {
		return nil
	}
	return d.writeWithinCluster(make([]byte, end-start), start)
}

// discardWithinChunk records only clusters that held data, so trimming an empty disk costs no memory.
func (d *Disk) discardWithinChunk(start, end int64) error {
	s, chunk := d.store, start/chunkSize
	s.mu.Lock()
	discarded := d.visibleData(chunk).and(clustersBetween(start, end))
	s.mu.Unlock()
	if discarded.empty() {
		return nil
	}
	top, err := d.writableLayer()
	if err != nil {
		return err
	}
	s.mu.Lock()
	top.mark(chunk, chunkMap{zero: discarded})
	s.scheduleCleanup(top.parent)
	s.mu.Unlock()
	return top.file.punch(Extent{Offset: start, Length: end - start})
}

// writableLayer returns the disk's own layer, which the first write after a fork creates.
func (d *Disk) writableLayer() (*layer, error) {
	if d.head != nil && !d.head.frozen {
		return d.head, nil
	}
	s := d.store
	file, err := s.files.create()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	parent := d.head
	d.head = newLayer(file.id, file, parent).hold()
	s.release(parent)
	return d.head, nil
}
