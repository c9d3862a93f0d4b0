package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
)

// A pack is rewritten once this share of it is dead, which bounds both waste and rewriting.
const compactAtDeadShare = 0.25

// census counts the live pages of one pack. It holds only while the pack has not been pinned again.
type census struct {
	pack   *pack
	pinned uint64
	live   []pageMask // by chunk
}

func (c *census) currentLocked() bool { return c.pack.pinned == c.pinned }

func (c *census) mark(r run) {
	end := int64(r.page) + r.storedPages()
	if short := int((end+chunkPages-1)/chunkPages) - len(c.live); short > 0 {
		c.live = append(c.live, make([]pageMask, short)...)
	}
	for page := int64(r.page); page < end; {
		n := min(end-page, chunkPages-page%chunkPages)
		c.live[page/chunkPages] |= pageMask((uint32(1)<<n - 1) << (page % chunkPages))
		page += n
	}
}

func (c *census) liveIn(chunk int) pageMask {
	if chunk >= len(c.live) {
		return 0
	}
	return c.live[chunk]
}

// Collect frees the dead parts of packs that are still partly in use. Call it after Remove or
// Replace; it is cheap when there is nothing to do. It holds up no other call, and leaves the packs
// that one is using for next time.
func (s *Store) Collect(ctx context.Context) error {
	if err := s.collecting.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.collecting.Release(1)
	if err := s.sweep(); err != nil {
		return err
	}
	counts, users := s.startCensus()
	var errs []error
	for _, e := range users {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := s.countPages(e, counts); err != nil {
			errs = append(errs, err)
		}
	}
	for _, c := range counts {
		if err := s.compact(ctx, c); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			errs = append(errs, fmt.Errorf("compact %s: %w", c.pack.path, err))
		}
	}
	return errors.Join(errs...)
}

// sweep deletes the packs that no manifest names.
func (s *Store) sweep() error {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return errClosed
	}
	var unused []*pack
	for _, p := range s.packs {
		if p.refs == 0 {
			unused = append(unused, p)
		}
	}
	pinLocked(unused...)
	s.mu.Unlock()
	return s.unpin(unused...)
}

// startCensus picks the packs to examine, and the snapshots that use them.
func (s *Store) startCensus() (counts map[packID]*census, users []*entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.newer > 0 {
		return nil, nil
	}
	counts = map[packID]*census{}
	for id, p := range s.packs {
		if p.suspect && p.pins == 0 {
			counts[id] = &census{pack: p, pinned: p.pinned}
		}
	}
	for _, e := range s.entries {
		if slices.ContainsFunc(e.packs, func(p *pack) bool { return counts[p.id] != nil }) {
			users = append(users, e)
		}
	}
	return counts, users
}

// countPages marks the pages that e uses. If e has been removed or replaced meanwhile, that pinned
// its packs, so their counts will not be acted on.
func (s *Store) countPages(e *entry, counts map[packID]*census) error {
	m, err := s.readManifest(e.Key)
	if err != nil {
		for _, p := range e.packs {
			delete(counts, p.id)
		}
		if errors.Is(err, os.ErrNotExist) {
			return nil
		}
		return e.readError(err)
	}
	for _, l := range m.streams {
		for _, r := range l.runs {
			if c := counts[m.packs[r.pack]]; c != nil {
				c.mark(r)
			}
		}
	}
	return nil
}

// compact rewrites a pack under the same name and page numbers, so that no manifest changes.
func (s *Store) compact(ctx context.Context, c *census) error {
	s.mu.Lock()
	current := c.currentLocked()
	s.mu.Unlock()
	if !current {
		return nil
	}
	old, err := openPackFile(c.pack.path)
	if err != nil {
		return s.settle(c, func() error { return err })
	}
	defer old.closer.Close()
	if deadShare(old, c) < compactAtDeadShare {
		return s.settle(c, func() error { return nil })
	}
	out, err := createPack(&s.folder, c.pack.id)
	if err != nil {
		return err
	}
	defer out.discard()
	for i, chunk := range old.chunks {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := copyLivePages(out, old, chunk, chunk.mask&c.liveIn(i)); err != nil {
			return err
		}
	}
	if err := out.finish(); err != nil {
		return err
	}
	return s.settle(c, out.publish)
}

// settle acts on a census if it still holds.
func (s *Store) settle(c *census, act func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !c.currentLocked() {
		return nil
	}
	err := act()
	c.pack.suspect = err != nil
	return err
}

func deadShare(f *packFile, c *census) float64 {
	dead, total := 0, 1
	for i, chunk := range f.chunks {
		if pages := chunk.mask.count(); pages > 0 {
			size := int(chunk.length) + pages*hashSize
			total += size
			dead += size * (chunk.mask &^ c.liveIn(i)).count() / pages
		}
	}
	return float64(dead) / float64(total)
}

func copyLivePages(out *packWriter, from *packFile, c chunkEntry, live pageMask) error {
	if live == 0 {
		return out.add(0, nil, nil)
	}
	frame, err := from.frame(nil, c)
	if err != nil {
		return err
	}
	hashes, err := from.hashes(c)
	if err != nil {
		return err
	}
	if live == c.mask {
		return out.add(live, frame, hashes)
	}
	pages, err := decompress(nil, frame, c.mask.count()*pageSize)
	if err != nil {
		return err
	}
	keptPages, keptHashes := pages[:0], hashes[:0]
	for i := range uint32(chunkPages) {
		if rank := c.mask.rank(i); live.has(i) {
			keptPages = append(keptPages, pageAt(pages, rank)...)
			keptHashes = append(keptHashes, hashes[rank*hashSize:][:hashSize]...)
		}
	}
	return out.add(live, compress(frame[:0], keptPages), keptHashes)
}
