package cow

import (
	"io"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A Disk is a fixed number of bytes that can be forked without copying any.
// A DiskStore makes it and gives the lock order. Its methods may be called concurrently.
type Disk struct {
	store *DiskStore
	size  int64
	base  *layerFile // what shows where no layer has anything; nil for zeros

	// access is shared by reads, and exclusive for whatever changes the disk's contents or head.
	access sync.RWMutex

	// Guarded by store.mu.
	head   *layer // newest layer, held; nil until the first write
	name   *diskName
	routes routeCache
	closed bool
}

var errDiskClosed = fault.New(fault.WrongState, "the disk is closed")

// Size returns the disk's capacity in bytes.
func (d *Disk) Size() int64 { return d.size }

// Fork returns an anonymous copy of the disk. It takes constant time and touches no file.
func (d *Disk) Fork() (*Disk, error) {
	d.access.Lock()
	defer d.access.Unlock()
	s := d.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.closed || s.closed {
		return nil, errDiskClosed
	}
	d.freeze()
	return s.addDisk(d.size, d.base, d.head.hold()), nil
}

// freeze makes the next write start a new layer. The caller holds access and store.mu.
func (d *Disk) freeze() {
	if d.head != nil && !d.head.frozen {
		d.head.frozen = true
		d.routes = routeCache{}
		d.store.scheduleCleanup(d.head.parent)
		if d.store.fillsHoles {
			d.store.schedule(filledLayer{d.head})
		}
	}
}

// Close frees an anonymous disk. A named one stays in the store, ready for Open.
// Close does not flush.
func (d *Disk) Close() error {
	d.access.Lock()
	defer d.access.Unlock()
	s := d.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.closed {
		return nil
	}
	d.freeze()
	if d.name != nil {
		d.name.disk, d.name.parked = nil, d.head
	} else {
		s.release(d.head)
	}
	d.closed, d.head, d.routes = true, nil, routeCache{}
	delete(s.disks, d)
	return nil
}

// Flush makes everything written so far survive a crash or power loss, in this disk if it has
// a name and in any named fork made later. Reads, writes and forks go on meanwhile.
func (d *Disk) Flush() error {
	s := d.store
	s.mu.Lock()
	if d.closed || s.closed {
		s.mu.Unlock()
		return errDiskClosed
	}
	head := d.head.hold()
	s.calls.Add(1)
	s.mu.Unlock()
	defer s.calls.Done()
	defer s.lockAndRelease(head)

	if d.base != nil {
		return nil // it can have no name, so nothing could find it after a crash
	}
	if err := s.saveChain(head); err != nil {
		return err
	}
	// A SetName that this misses comes later, and so finds the chain saved.
	s.mu.Lock()
	name := d.name
	s.mu.Unlock()
	if name == nil {
		return nil
	}
	return s.saveName(name, head)
}

// ReadAt implements io.ReaderAt.
func (d *Disk) ReadAt(p []byte, off int64) (int, error) {
	if off < 0 {
		return 0, d.checkRange(off, int64(len(p)))
	}
	n := int(min(int64(len(p)), max(d.size-off, 0)))
	d.access.RLock()
	defer d.access.RUnlock()
	if err := d.read(p[:n], off); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt implements io.WriterAt. If it fails, each byte in the range is either old or new.
func (d *Disk) WriteAt(p []byte, off int64) (int, error) {
	if err := d.checkRange(off, int64(len(p))); err != nil {
		return 0, err
	}
	d.access.Lock()
	defer d.access.Unlock()
	if err := d.write(p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Discard makes n bytes at off read as zeros, and frees the space that no other disk needs.
func (d *Disk) Discard(off, n int64) error {
	if err := d.checkRange(off, n); err != nil {
		return err
	}
	d.access.Lock()
	defer d.access.Unlock()
	if d.closed {
		return errDiskClosed
	}
	end := off + n
	wholeStart := min(clusterCeil(off), end)
	wholeEnd := max(clusterFloor(end), wholeStart)
	if err := d.zeroWithinCluster(off, wholeStart); err != nil {
		return err
	}
	if err := d.zeroWithinCluster(wholeEnd, end); err != nil {
		return err
	}
	for off := wholeStart; off < wholeEnd; off = chunkEnd(off) {
		if err := d.discardWithinChunk(off, min(chunkEnd(off), wholeEnd)); err != nil {
			return err
		}
	}
	return nil
}

func (d *Disk) checkRange(off, n int64) error {
	if off < 0 || n < 0 || off > d.size || n > d.size-off {
		return fault.New(fault.Invalid, "%d bytes at offset %d lie outside the disk, which has %d bytes",
			n, off, d.size)
	}
	return nil
}
