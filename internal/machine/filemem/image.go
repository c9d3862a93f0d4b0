package filemem

import (
	"os"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
)

// layer is one file. Only holders changes once an image has it.
type layer struct {
	file    *os.File
	stored  Pages        // those that take up space
	holders atomic.Int32 // the memories that use it; the file is closed when none is left
}

// retain fails if the layer's file is closed.
func (l *layer) retain() bool {
	for n := l.holders.Load(); n > 0; n = l.holders.Load() {
		if l.holders.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

func (l *layer) release() {
	if l.holders.Add(-1) == 0 {
		l.file.Close()
	}
}

// run is pages that come from one layer, or are zeros if that is nil.
type run struct {
	span
	layer *layer
}

// appendRun joins neighbours.
func appendRun(runs []run, r run) []run {
	if r.size() == 0 {
		return runs
	}
	if last := len(runs) - 1; last >= 0 && runs[last].layer == r.layer {
		runs[last].end = r.end
		return runs
	}
	return append(runs, r)
}

// image is the contents of a memory at one instant, and never changes.
type image struct {
	geometry
	runs   []run // in order, covering the memory
	layers []*layer
	data   Pages // all other pages are zeros

	mu      sync.Mutex // guards compact
	compact *image     // the same contents in few runs; its layers may have been closed since
}

func newImage(g geometry, runs []run, data Pages) *image {
	i := &image{geometry: g, runs: runs, data: data}
	for _, r := range runs {
		if r.layer != nil && !slices.Contains(i.layers, r.layer) {
			i.layers = append(i.layers, r.layer)
		}
	}
	return i
}

// retain cannot fail while the caller holds the image's layers.
func (i *image) retain() bool {
	for n, l := range i.layers {
		if !l.retain() {
			for _, held := range i.layers[:n] {
				held.release()
			}
			return false
		}
	}
	return true
}

func (i *image) release() {
	for _, l := range i.layers {
		l.release()
	}
}

func (i *image) read(data []byte, offset int64) error {
	page := int(offset / i.pageSize)
	for n := sort.Search(len(i.runs), func(n int) bool { return i.runs[n].end > page }); len(data) > 0; n++ {
		r := i.runs[n]
		part := data[:min(int64(len(data)), int64(r.end)*i.pageSize-offset)]
		if r.layer == nil {
			clear(part)
		} else if _, err := r.layer.file.ReadAt(part, offset); err != nil {
			return err
		}
		data, offset = data[len(part):], offset+int64(len(part))
	}
	return nil
}

// pieces describes the image to a holder, which must map anew each run that is stale.
func (i *image) pieces(stale func(run) bool) []Piece {
	pieces := make([]Piece, len(i.runs))
	for n, r := range i.runs {
		pieces[n] = Piece{Extent: i.extent(r.span), Keep: !stale(r)}
		if r.layer != nil && !pieces[n].Keep {
			pieces[n].File = r.layer.file
		}
	}
	return pieces
}

func everyRun(run) bool { return true }

// compacted returns, retained, the same contents in at most limit runs. It aims far lower, so
// that many later callers can share the copy.
func (i *image) compacted(limit int, dir *folder) (_ *image, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.compact == nil || len(i.compact.runs) > limit || !i.compact.retain() {
		i.compact, err = i.extend(change{written: i.empty(), data: i.data, maxRuns: max(limit/64, minRuns)}, dir)
	}
	return i.compact, err
}
