// Package images knows which stored images are in use, and opens each once for all machines.
package images

import (
	"errors"
	"io"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// A Pool shares the open images of a store.
type Pool struct {
	store    *image.Store
	recorded func(digest string) bool

	mu    sync.Mutex
	pins  map[string]int         // by digest
	files map[string]*image.File // likewise
}

// New returns a Pool. An image is in use while it is pinned or recorded. The Pool's lock is held around recorded, so
// that no image is missed on its way between the two.
func New(store *image.Store, recorded func(digest string) bool) *Pool {
	return &Pool{store: store, recorded: recorded, pins: map[string]int{}, files: map[string]*image.File{}}
}

// Pin keeps images from removal on their way into a record, or while only a machine in RAM refers to them.
func (p *Pool) Pin(digests ...string) (unpin func()) {
	count := func(delta int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, digest := range digests {
			if p.pins[digest] += delta; p.pins[digest] == 0 {
				delete(p.pins, digest)
			}
		}
	}
	count(1)
	return func() { count(-1) }
}

// InUse reports whether an image must be kept.
func (p *Pool) InUse(digest string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pins[digest] > 0 || p.recorded(digest)
}

// Table opens images that are in use.
func (p *Pool) Table(slots []string) (_ Table, err error) {
	table := make(Table, len(slots))
	for i, digest := range slots {
		if table[i], err = p.open(digest); err != nil {
			return nil, err
		}
	}
	return table, nil
}

func (p *Pool) open(digest string) (*image.File, error) {
	p.mu.Lock()
	file := p.files[digest]
	p.mu.Unlock()
	if file != nil {
		return file, nil
	}
	// Not with the lock, since the store holds its own around InUse.
	opened, err := p.store.Open(digest)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if file := p.files[digest]; file != nil {
		return file, opened.Close()
	}
	p.files[digest] = opened
	return opened, nil
}

// CloseUnused closes an image unless it is in use, so that its space is freed if it has been removed.
func (p *Pool) CloseUnused(digest string) error {
	p.mu.Lock()
	file := p.files[digest]
	if file == nil || p.pins[digest] > 0 || p.recorded(digest) {
		p.mu.Unlock()
		return nil
	}
	delete(p.files, digest)
	p.mu.Unlock()
	return file.Close()
}

// Close closes every image. No other call may be in flight.
func (p *Pool) Close() (err error) {
	for _, file := range p.files {
		err = errors.Join(err, file.Close())
	}
	return err
}

// A Table is a machine's image disk: image i starts at guest.ImageOffset(i), and all else reads as zeros.
// It never changes, so forks share it.
type Table []*image.File

func (t Table) ReadAt(p []byte, offset int64) (int, error) {
	end, filled := offset+int64(len(p)), int64(0)
	for slot, file := range t {
		start := guest.ImageOffset(slot)
		from, to := max(offset, start), min(end, start+file.Size)
		if from >= to {
			continue
		}
		clear(p[filled : from-offset])
		part := p[from-offset : to-offset]
		if n, err := file.ReadAt(part, from-start); n < len(part) {
			return int(from-offset) + n, errors.Join(io.ErrUnexpectedEOF, err)
		}
		filled = to - offset
	}
	clear(p[filled:])
	return len(p), nil
}
