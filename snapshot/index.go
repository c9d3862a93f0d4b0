package snapshot

import (
	"bytes"
	"context"
	"slices"
	"sync"
)

// maxIndexPages bounds the index's memory. Beyond it, saves share pages only with the newer packs.
const maxIndexPages = 1 << 22

// pageIndex suggests where a page with some hash is stored. It keeps only the start of each hash
// and may be out of date, so a suggestion must be checked against the pack.
type pageIndex struct {
	mu     sync.Mutex
	limit  int
	places map[uint64]indexedPlace
	packs  []*pack
	seen   map[*pack]int // how many pages each added
}

type indexedPlace struct{ pack, page uint32 }

func (x *pageIndex) suggest(hash *pageHash) (*pack, uint32) {
	x.mu.Lock()
	defer x.mu.Unlock()
	place, ok := x.places[le.Uint64(hash[:])]
	if !ok {
		return nil, 0
	}
	return x.packs[place.pack], place.page
}

// refresh adds the packs that were written since the last call.
func (x *pageIndex) refresh(ctx context.Context, s *Store) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	packs := s.allPacks()
	slices.SortFunc(packs, func(a, b *pack) int { return bytes.Compare(b.id[:], a.id[:]) })
	live := 0
	for _, p := range packs {
		live += x.seen[p]
	}
	if x.places == nil || len(x.places) > min(2*live, x.limit) || len(x.seen) > 2*len(packs) {
		x.places, x.packs, x.seen = map[uint64]indexedPlace{}, nil, map[*pack]int{}
	}
	room := x.limit / 2
	for _, p := range packs {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, seen := x.seen[p]; seen || !s.tryPin(p) {
			continue
		}
		x.seen[p] = 0
		if room > 0 {
			x.add(p)
			room -= x.seen[p]
		}
		_ = s.unpin(p) // Collect reports a pack that cannot be deleted
	}
	return nil
}

// add skips what it cannot read: that costs only sharing.
func (x *pageIndex) add(p *pack) {
	f, err := p.open()
	if err != nil {
		return
	}
	hashes, err := f.read(nil, f.hashesAt, f.pages*hashSize)
	if err != nil {
		return
	}
	number := uint32(len(x.packs))
	x.packs, x.seen[p] = append(x.packs, p), f.pages
	for page := range uint32(len(f.chunks) * chunkPages) {
		if !f.chunks[page/chunkPages].mask.has(page % chunkPages) {
			continue
		}
		// The newer copy wins: it was written because the older one was gone or damaged.
		key := le.Uint64(hashes)
		if old, ok := x.places[key]; !ok || bytes.Compare(x.packs[old.pack].id[:], p.id[:]) < 0 {
			x.places[key] = indexedPlace{number, page}
		}
		hashes = hashes[hashSize:]
	}
}
