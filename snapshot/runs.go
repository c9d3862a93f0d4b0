package snapshot

import (
	"iter"
	"math"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/extent"
)

// A run says where count pages of a stream, from page number at, are stored.
type run struct {
	at, count int64
	pack      uint32 // index in the manifest's list
	page      uint32 // number in that pack
	repeat    bool   // every page is that one, rather than its successors
}

func (r run) end() int64 { return r.at + r.count }

// slice returns the part of r between two page numbers of the stream. It may be empty.
func (r run) slice(from, to int64) run {
	from, to = max(from, r.at), min(to, r.end())
	if from >= to {
		return run{at: from}
	}
	if !r.repeat {
		r.page += uint32(from - r.at)
	}
	r.at, r.count = from, to-from
	r.repeat = r.repeat && r.count > 1
	return r
}

// storedPages is how many different pages of the pack r uses.
func (r run) storedPages() int64 {
	if r.repeat {
		return 1
	}
	return r.count
}

// appendPage adds a run of one page, extending the last run if it can.
func appendPage(runs []run, next run) []run {
	if len(runs) == 0 {
		return append(runs, next)
	}
	last := &runs[len(runs)-1]
	switch {
	case last.end() != next.at || last.pack != next.pack:
		return append(runs, next)
	case last.page == next.page && last.storedPages() == 1:
		last.repeat = true
	case last.repeat || int64(last.page)+last.count != int64(next.page):
		return append(runs, next)
	}
	last.count++
	return runs
}

// align cuts two lists of runs into pairs that cover the same pages. A side with a hole there is empty.
func align(a, b []run) iter.Seq2[run, run] {
	return func(yield func(run, run) bool) {
		var from int64
		for len(a) > 0 || len(b) > 0 {
			x, y := firstFrom(a, from), firstFrom(b, from)
			from = min(x.at, y.at)
			to := min(x.edgeAfter(from), y.edgeAfter(from))
			if !yield(x.slice(from, to), y.slice(from, to)) {
				return
			}
			if x.end() == to {
				a = a[1:]
			}
			if y.end() == to {
				b = b[1:]
			}
			from = to
		}
	}
}

func firstFrom(runs []run, from int64) run {
	if len(runs) == 0 {
		return run{at: math.MaxInt64}
	}
	return runs[0].slice(from, math.MaxInt64)
}

func (r run) edgeAfter(page int64) int64 {
	if r.at > page {
		return r.at
	}
	return r.end()
}

// layout is a stream's entry in a manifest.
type layout struct {
	size int64
	runs []run
}

// Size and Extents are the part of cow.Sparse that needs no page.
func (l layout) Size() int64                    { return l.size }
func (l layout) Extents() ([]cow.Extent, error) { return l.extents(), nil }

func pagesIn(size int64) int64 { return (size + pageSize - 1) / pageSize }

// extent gives r in bytes. Only the stream's last page can be short.
func (l layout) extent(r run) cow.Extent {
	return cow.Extent{Offset: r.at * pageSize, Length: min(r.end()*pageSize, l.size) - r.at*pageSize}
}

func (l layout) extents() (extents []cow.Extent) {
	for _, r := range l.runs {
		e := l.extent(r)
		extents = extent.Append(extents, e.Offset, e.Length)
	}
	return extents
}
