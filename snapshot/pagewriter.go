package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"io"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// batchPages is how many pages are read, hashed, compressed or written at a time.
const batchPages = 256

var zeroPage [pageSize]byte

// pageWriter turns the streams of one save into runs, and puts the pages that the store lacks in packs.
type pageWriter struct {
	store   *Store
	hashes  hashCache
	pinned  map[*pack]bool
	packIDs []packID // the manifest's list
	numbers map[packID]uint32
	added   int64
	runs    int

	// The pack being written, if any.
	out    *packWriter
	outID  packID
	outHas map[pageHash]uint32 // the number of each of its pages

	// New pages that are not yet compressed.
	fresh, freshHashes []byte
	frames             [batchPages / chunkPages][]byte

	batch      []byte
	batchPages []int64 // where in the stream each page of batch belongs
}

func (w *pageWriter) close(failed bool) {
	if w.out != nil {
		w.out.discard()
	}
	var packs []*pack
	w.store.mu.Lock()
	for p := range w.pinned {
		p.suspect = p.suspect || failed
		packs = append(packs, p)
	}
	w.store.mu.Unlock()
	_ = w.store.unpin(packs...) // Collect reports a pack that cannot be deleted
}

// writeStream reads each byte of the stream's extents once, in order.
func (w *pageWriter) writeStream(ctx context.Context, stream cow.Sparse) (layout, error) {
	l := layout{size: stream.Size()}
	extents, err := stream.Extents()
	if err != nil {
		return l, err
	}
	var at int64
	for _, e := range extents {
		if e.Offset < at || e.Length < 0 || e.Length > l.size-e.Offset {
			return l, fault.New(fault.Invalid,
				"a stream's extent of %d bytes at %d is out of order or out of range", e.Length, e.Offset)
		}
		for at = e.Offset; at < e.Offset+e.Length; {
			part := w.reserve(at, e.Offset+e.Length-at)
			if len(part) == 0 {
				if err := w.placeBatch(ctx, &l); err != nil {
					return l, err
				}
			} else if n, err := stream.ReadAt(part, at); n < len(part) {
				return l, cmp.Or(err, io.ErrUnexpectedEOF)
			}
			at += int64(len(part))
		}
	}
	err = w.placeBatch(ctx, &l)
	w.runs += len(l.runs)
	return l, err
}

// reserve returns room in the batch for the start of a range of the stream, or none if it is full.
func (w *pageWriter) reserve(offset, length int64) []byte {
	page, start := offset/pageSize, len(w.batch)+int(offset%pageSize)
	if n := len(w.batchPages); n > 0 && w.batchPages[n-1] == page { // the previous extent ended in this page
		page, start = page+1, start-pageSize
	}
	for ; page*pageSize < offset+length && len(w.batchPages) < batchPages; page++ {
		w.batchPages = append(w.batchPages, page)
		w.batch = append(w.batch, zeroPage[:]...)
	}
	if start >= len(w.batch) {
		return nil
	}
	return w.batch[start:][:min(length, int64(len(w.batch)-start))]
}

func pageAt(pages []byte, i int) []byte { return pages[i*pageSize:][:pageSize] }

// placeBatch empties the batch into l.
func (w *pageWriter) placeBatch(ctx context.Context, l *layout) error {
	var hashes [batchPages]pageHash // left zero for a zero page
	parallel(len(w.batchPages), func(i int) {
		if page := pageAt(w.batch, i); !bytes.Equal(page, zeroPage[:]) {
			hashes[i] = sha256.Sum256(page)
		}
	})
	err := ctx.Err()
	if err != nil {
		return err
	}
	for i, at := range w.batchPages {
		if hashes[i] == (pageHash{}) {
			continue
		}
		id, page, found := w.find(&hashes[i])
		if !found {
			if id, page, err = w.add(ctx, &hashes[i], pageAt(w.batch, i)); err != nil {
				return err
			}
		}
		l.runs = appendPage(l.runs, run{at: at, count: 1, pack: w.number(id), page: page})
	}
	w.batch, w.batchPages = w.batch[:0], w.batchPages[:0]
	return w.checkLimits(len(l.runs))
}

func (w *pageWriter) checkLimits(moreRuns int) error {
	if w.runs+moreRuns > maxRuns || len(w.packIDs) > maxPacks {
		return oversized("its pages lie in over %d runs or %d packs", maxRuns, maxPacks)
	}
	return nil
}

func (w *pageWriter) number(id packID) uint32 {
	n, ok := w.numbers[id]
	if !ok {
		n = uint32(len(w.packIDs))
		w.numbers[id], w.packIDs = n, append(w.packIDs, id)
	}
	return n
}

func (w *pageWriter) find(hash *pageHash) (_ packID, page uint32, found bool) {
	if page, ok := w.outHas[*hash]; ok {
		return w.outID, page, true
	}
	p, page := w.store.index.suggest(hash)
	if p == nil || p.damaged.Load() || !w.pin(p) {
		return packID{}, 0, false
	}
	stored, ok := w.hashes.of(p, page)
	return p.id, page, ok && stored == *hash
}

// pin keeps a pack whole until the save ends, unless it is already on its way out.
func (w *pageWriter) pin(p *pack) bool {
	if !w.pinned[p] && w.store.tryPin(p) {
		w.pinned[p] = true
	}
	return w.pinned[p]
}

func (w *pageWriter) add(ctx context.Context, hash *pageHash, data []byte) (_ packID, page uint32, err error) {
	if w.out == nil {
		w.outID, w.outHas = newPackID(), map[pageHash]uint32{}
		if w.out, err = createPack(&w.store.folder, w.outID); err != nil {
			return packID{}, 0, err
		}
	}
	page = uint32(len(w.outHas))
	w.outHas[*hash] = page
	w.fresh, w.freshHashes = append(w.fresh, data...), append(w.freshHashes, hash[:]...)
	switch {
	case page+1 == w.store.packPages:
		if err = w.sealPack(); err == nil {
			err = w.store.index.refresh(ctx, w.store)
		}
	case len(w.fresh) == batchPages*pageSize:
		err = w.compressFresh()
	}
	return w.outID, page, err
}

func (w *pageWriter) compressFresh() (err error) {
	chunks := slices.Collect(slices.Chunk(w.fresh, chunkSize))
	parallel(len(chunks), func(i int) { w.frames[i] = compress(w.frames[i][:0], chunks[i]) })
	for i := 0; i < len(chunks) && err == nil; i++ {
		pages := len(chunks[i]) / pageSize
		hashes := w.freshHashes[i*chunkPages*hashSize:][:pages*hashSize]
		err = w.out.add(pageMask(uint32(1)<<pages-1), w.frames[i], hashes)
	}
	w.fresh, w.freshHashes = w.fresh[:0], w.freshHashes[:0]
	return err
}

// sealPack hands the pack being written to the store, and keeps a pin on it.
func (w *pageWriter) sealPack() error {
	if w.out == nil {
		return nil
	}
	for _, step := range []func() error{w.compressFresh, w.out.finish, w.out.publish} {
		if err := step(); err != nil {
			return err
		}
	}
	w.added += w.out.size
	w.out, w.outHas = nil, nil
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	p := w.store.addPackLocked(w.outID)
	pinLocked(p)
	w.pinned[p] = true
	return nil
}

// parallel calls f for 0 to n-1, on several cores.
func parallel(n int, f func(i int)) {
	var group sync.WaitGroup
	stride := min(workers(), n)
	for first := range stride {
		group.Go(func() {
			for i := first; i < n; i += stride {
				f(i)
			}
		})
	}
	group.Wait()
}
