package snapshot

import (
	"errors"
	"sync"
	"sync/atomic"
)

// pack is a store's account of one pack file.
type pack struct {
	id   packID
	path string
	// damaged is set when a read finds corruption, so that later saves store those pages anew.
	damaged atomic.Bool

	// Guarded by Store.mu.
	refs    int    // manifests that name it
	pins    int    // operations that are using it
	pinned  uint64 // times it was ever pinned
	suspect bool   // may have dead pages that Collect has not counted

	// The file is opened under opening by whoever holds a pin, and closed with the last pin.
	opening sync.Mutex
	file    *packFile
}

// open needs a pin.
func (p *pack) open() (_ *packFile, err error) {
	p.opening.Lock()
	defer p.opening.Unlock()
	if p.file == nil {
		p.file, err = openPackFile(p.path)
	}
	return p.file, err
}

func (s *Store) addPackLocked(id packID) *pack {
	p := &pack{id: id, path: s.folder.path(id.fileName())}
	s.packs[id] = p
	return p
}

func pinLocked(packs ...*pack) {
	for _, p := range packs {
		p.pins++
		p.pinned++
	}
}

// tryPin fails if the pack has been deleted.
func (s *Store) tryPin(p *pack) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.packs[p.id] != p {
		return false
	}
	pinLocked(p)
	return true
}

// unpin deletes those of the packs that nothing needs any more. Any that it fails to delete,
// Collect tries again.
func (s *Store) unpin(packs ...*pack) error {
	var dead []*pack
	s.mu.Lock()
	for _, p := range packs {
		if p.pins--; p.pins > 0 {
			continue
		}
		if p.file != nil {
			p.file.closer.Close()
			p.file = nil
		}
		if p.refs == 0 && !s.closed && s.newer == 0 {
			delete(s.packs, p.id)
			dead = append(dead, p)
		}
	}
	s.mu.Unlock()
	var errs []error
	for _, p := range dead {
		if err := s.folder.remove(p.id.fileName()); err != nil {
			errs = append(errs, err)
			s.mu.Lock()
			s.packs[p.id] = p
			s.mu.Unlock()
		}
	}
	return errors.Join(errs...)
}

type chunkKey struct {
	pack  *pack
	chunk uint32
}

// hashCache reads the hashes of stored pages, a chunk's worth at a time.
type hashCache map[chunkKey][]byte

// of needs a pin. It fails for a page that is absent or unreadable.
func (cache hashCache) of(p *pack, page uint32) (hash pageHash, ok bool) {
	f, err := p.open()
	if err != nil {
		return hash, false
	}
	c, rank, ok := f.chunkOf(page)
	if !ok {
		return hash, false
	}
	key := chunkKey{p, page / chunkPages}
	hashes := cache[key]
	if hashes == nil {
		if hashes, err = f.hashes(c); err != nil {
			return hash, false
		}
		if len(cache) >= 1024 {
			clear(cache)
		}
		cache[key] = hashes
	}
	hash = pageHash(hashes[rank*hashSize:])
	return hash, hash != pageHash{} // two wiped sectors do not make two pages equal
}
