package cow

import (
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
)

const simSector = 512

// A simHost is a folder in memory that keeps only POSIX's promises: after power loss, any subset
// of the unsynced sectors and of the unsynced folder changes remains.
type simHost struct {
	mu       sync.Mutex
	files    map[string]*simInode
	durable  map[string]*simInode
	pending  []func(map[string]*simInode)
	handles  int
	capacity int64                 // in bytes; 0 for no limit
	before   func(op string) error // sees every operation under mu, and may fail it
}

type simContents struct {
	sectors map[int64]*[simSector]byte // a sector is replaced, never changed
	size    int64
}

func (c simContents) clone() simContents { return simContents{maps.Clone(c.sectors), c.size} }

type simInode struct{ now, durable simContents }

func newSimHost() *simHost {
	return &simHost{files: map[string]*simInode{}, durable: map[string]*simInode{}}
}

func (h *simHost) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *simHost) do(op string, action func() error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.before != nil {
		if err := h.before(op); err != nil {
			return err
		}
	}
	return action()
}

// afterKill returns the folder as the next process would find it. The caller holds mu.
func (h *simHost) afterKill() *simHost {
	return h.afterCrash(h.files, func(n *simInode) simContents { return n.now.clone() })
}

// afterPowerLoss returns one state that the folder could be in. The caller holds mu.
func (h *simHost) afterPowerLoss(r *rand.Rand) *simHost {
	files := maps.Clone(h.durable)
	for _, change := range h.pending {
		if r.IntN(2) == 0 {
			change(files)
		}
	}
	return h.afterCrash(files, func(n *simInode) simContents {
		c, luck := n.durable.clone(), r.IntN(3)
		survives := func() bool { return r.IntN(2) < luck }
		if survives() {
			c.size = n.now.size
		}
		for i := range c.sectors {
			if n.now.sectors[i] == nil && survives() {
				delete(c.sectors, i)
			}
		}
		for i, sector := range n.now.sectors {
			if i*simSector < c.size && survives() {
				c.sectors[i] = sector
			}
		}
		return c
	})
}

func (h *simHost) afterCrash(files map[string]*simInode, remains func(*simInode) simContents) *simHost {
	next := newSimHost()
	for name, n := range files {
		c := remains(n)
		next.files[name] = &simInode{c, c.clone()}
	}
	next.durable = maps.Clone(next.files)
	return next
}

// used returns the bytes allocated. The caller holds mu.
func (h *simHost) used() (n int64) {
	for _, f := range h.files {
		n += int64(len(f.now.sectors)) * simSector
	}
	return n
}

func (h *simHost) change(apply func(map[string]*simInode)) {
	apply(h.files)
	h.pending = append(h.pending, apply)
}

func (h *simHost) open(name string, create bool) (f hostFile, err error) {
	err = h.do("open", func() error {
		if create {
			empty := simContents{sectors: map[int64]*[simSector]byte{}}
			n := &simInode{empty, empty.clone()}
			h.change(func(files map[string]*simInode) { files[name] = n })
		}
		if h.files[name] == nil {
			return fs.ErrNotExist
		}
		h.handles++
		f = &simFile{h, h.files[name]}
		return nil
	})
	return f, err
}

func (h *simHost) rename(from, to string) error {
	return h.do("rename", func() error {
		n := h.files[from]
		h.change(func(files map[string]*simInode) { delete(files, from); files[to] = n })
		return nil
	})
}

func (h *simHost) remove(name string) error {
	return h.do("remove", func() error {
		if h.files[name] == nil {
			return fs.ErrNotExist
		}
		h.change(func(files map[string]*simInode) { delete(files, name) })
		return nil
	})
}

func (h *simHost) list() (names []string, err error) {
	err = h.do("list", func() error { names = slices.Sorted(maps.Keys(h.files)); return nil })
	return names, err
}

func (h *simHost) sync() error {
	return h.do("syncdir", func() error { h.durable, h.pending = maps.Clone(h.files), nil; return nil })
}

func (h *simHost) close() error { return nil }

type simFile struct {
	host  *simHost
	inode *simInode // nil once closed
}

func (f *simFile) ReadAt(p []byte, off int64) (n int, err error) {
	err = f.host.do("read", func() error {
		c := f.inode.now
		part := p[:min(int64(len(p)), max(c.size-off, 0))]
		for n < len(part) {
			at := off + int64(n)
			sector := c.sectors[at/simSector]
			if sector == nil {
				sector = new([simSector]byte)
			}
			n += copy(part[n:], sector[at%simSector:])
		}
		if n < len(p) {
			return io.EOF
		}
		return nil
	})
	return n, err
}

func (f *simFile) WriteAt(p []byte, off int64) (n int, err error) {
	err = f.host.do("write", func() error {
		c, free := &f.inode.now, f.host.capacity-f.host.used()
		for n < len(p) {
			at := off + int64(n)
			var sector [simSector]byte
			if old := c.sectors[at/simSector]; old != nil {
				sector = *old
			} else if free -= simSector; free < 0 && f.host.capacity > 0 {
				return syscall.ENOSPC
			}
			n += copy(sector[at%simSector:], p[n:])
			c.sectors[at/simSector], c.size = &sector, max(c.size, off+int64(n))
		}
		return nil
	})
	return n, err
}

func (f *simFile) sync() error {
	return f.host.do("sync", func() error { f.inode.durable = f.inode.now.clone(); return nil })
}

func (f *simFile) punch(e Extent) error {
	return f.host.do("punch", func() error {
		maps.DeleteFunc(f.inode.now.sectors, func(i int64, _ *[simSector]byte) bool {
			return i*simSector >= e.Offset && (i+1)*simSector <= e.Offset+e.Length
		})
		return nil
	})
}

func (f *simFile) usage() (size, allocated int64, err error) {
	err = f.host.do("stat", func() error {
		size, allocated = f.inode.now.size, int64(len(f.inode.now.sectors))*simSector
		return nil
	})
	return size, allocated, err
}

func (f *simFile) Close() error {
	f.host.locked(func() { f.host.handles--; f.inode = nil })
	return nil
}
