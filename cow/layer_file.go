package cow

import (
	"container/list"
	"errors"
	"io"
	"math/rand/v2"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// maxOpenLayers bounds the descriptors that a store keeps open between calls.
const maxOpenLayers = 256

// layerFiles opens data files on demand, and closes the least recently used.
type layerFiles struct {
	folder *diskFolder
	limit  int

	mu   sync.Mutex
	open list.List // of *layerFile, most recently used first
}

// A layerFile is a sparse file that has each of a layer's clusters at its offset in the disk.
// One with a base stands for a caller's read-only image instead.
type layerFile struct {
	pool *layerFiles
	id   uint64
	base io.ReaderAt

	// readers counts reads that have chosen this file. It is deleted only after them.
	readers sync.WaitGroup

	// Guarded by pool.mu.
	handle hostFile
	place  *list.Element
	users  int
}

func (p *layerFiles) create() (*layerFile, error) {
	f := &layerFile{pool: p, id: rand.Uint64() | 1} // 0 means no layer
	handle, err := p.folder.open(f.name(), true)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	f.handle, f.place = handle, p.open.PushFront(f)
	p.mu.Unlock()
	p.shrink(p.limit)
	return f, nil
}

// shrink closes idle files until at most limit are open.
func (p *layerFiles) shrink(limit int) {
	var surplus []hostFile
	p.mu.Lock()
	for e := p.open.Back(); e != nil && p.open.Len() > limit; {
		f := e.Value.(*layerFile)
		e = e.Prev()
		if f.users == 0 {
			surplus = append(surplus, f.detach())
		}
	}
	p.mu.Unlock()
	for _, handle := range surplus {
		handle.Close()
	}
}

// detach takes an open file's handle out of the pool. The caller holds pool.mu.
func (f *layerFile) detach() hostFile {
	handle := f.handle
	f.pool.open.Remove(f.place)
	f.handle, f.place = nil, nil
	return handle
}

func (f *layerFile) name() string { return layerFileName(f.id, dataSuffix) }

// use calls do with the file open.
func (f *layerFile) use(do func(hostFile) error) error {
	p := f.pool
	p.mu.Lock()
	if f.handle == nil {
		handle, err := p.folder.open(f.name(), false)
		if err != nil {
			p.mu.Unlock()
			return err
		}
		f.handle, f.place = handle, p.open.PushFront(f)
		defer p.shrink(p.limit)
	}
	p.open.MoveToFront(f.place)
	f.users++
	handle := f.handle
	p.mu.Unlock()

	err := do(handle)

	p.mu.Lock()
	f.users--
	p.mu.Unlock()
	return err
}

func (f *layerFile) read(p []byte, off int64) error {
	if f.base != nil {
		n, err := f.base.ReadAt(p, off)
		if errors.Is(err, io.EOF) {
			clear(p[n:])
			return nil
		}
		return err
	}
	return f.use(func(h hostFile) error {
		_, err := h.ReadAt(p, off)
		if errors.Is(err, io.EOF) {
			return fault.New(fault.Corrupt, "disk layer %s is truncated", f.name())
		}
		return err
	})
}

func (f *layerFile) write(p []byte, off int64) error {
	return f.use(func(h hostFile) error {
		_, err := h.WriteAt(p, off)
		return err
	})
}

// sync also reports whether a failure came from the sync itself, which may have lost data.
func (f *layerFile) sync() (lost bool, err error) {
	err = f.use(func(h hostFile) error {
		err := h.sync()
		lost = err != nil
		return err
	})
	return lost, err
}

// punch frees ranges that no map needs. Nothing relies on their reading as zeros,
// so a file system that cannot punch holes, or has no room to, only keeps the space.
func (f *layerFile) punch(extents ...Extent) error {
	if len(extents) == 0 {
		return nil
	}
	return f.use(func(h hostFile) error {
		for _, e := range extents {
			if err := h.punch(e); errors.Is(err, errors.ErrUnsupported) {
				break
			} else if err != nil && fault.CodeOf(err) != fault.Exhausted {
				return err
			}
		}
		return nil
	})
}

func (f *layerFile) usage() (size, allocated int64, err error) {
	err = f.use(func(h hostFile) error {
		size, allocated, err = h.usage()
		return err
	})
	return size, allocated, err
}

// run deletes a file that no layer has any more.
func (f *layerFile) run(s *DiskStore) error {
	f.readers.Wait()
	var handle hostFile
	f.pool.mu.Lock()
	if f.handle != nil {
		handle = f.detach()
	}
	f.pool.mu.Unlock()
	if handle != nil {
		handle.Close()
	}
	return strayFile(f.name()).run(s)
}
