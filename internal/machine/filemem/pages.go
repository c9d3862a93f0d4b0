package filemem

import (
	"iter"
	"math/bits"
)

// Pages is a set of page numbers, one bit each. Sets that meet have the same length.
type Pages []uint64

// span is the pages from first up to end.
type span struct{ first, end int }

func (s span) size() int { return s.end - s.first }

// geometry is the size of a memory and of its pages, in bytes.
type geometry struct{ size, pageSize int64 }

func (g geometry) all() span    { return span{0, int(g.size / g.pageSize)} }
func (g geometry) empty() Pages { return make(Pages, (g.all().end+63)/64) }

func (g geometry) extent(s span) Extent {
	return Extent{Offset: int64(s.first) * g.pageSize, Length: int64(s.size()) * g.pageSize}
}

// touched returns the pages that hold any part of an extent, which must not be empty.
func (g geometry) touched(e Extent) span {
	return span{int(e.Offset / g.pageSize), int((e.Offset + e.Length + g.pageSize - 1) / g.pageSize)}
}

// words yields the index of each word that the span reaches, and the span's bits in it.
func (s span) words(yield func(int, uint64) bool) {
	for at := s.first; at < s.end; {
		n := min(s.end-at, 64-at%64)
		if !yield(at/64, ^uint64(0)>>(64-n)<<(at%64)) {
			return
		}
		at += n
	}
}

func (p Pages) add(s span) {
	for i, mask := range s.words {
		p[i] |= mask
	}
}

func (p Pages) remove(s span) {
	for i, mask := range s.words {
		p[i] &^= mask
	}
}

func (p Pages) count(s span) (n int) {
	for i, mask := range s.words {
		n += bits.OnesCount64(p[i] & mask)
	}
	return n
}

func (p Pages) combine(q Pages, op func(a, b uint64) uint64) Pages {
	result := make(Pages, len(p))
	for i := range p {
		result[i] = op(p[i], q[i])
	}
	return result
}

func (p Pages) or(q Pages) Pages  { return p.combine(q, func(a, b uint64) uint64 { return a | b }) }
func (p Pages) and(q Pages) Pages { return p.combine(q, func(a, b uint64) uint64 { return a & b }) }
func (p Pages) without(q Pages) Pages {
	return p.combine(q, func(a, b uint64) uint64 { return a &^ b })
}

// next returns the first page of s whose bit differs from those of skip, or the end of s.
func (p Pages) next(s span, skip uint64) int {
	for i, mask := range s.words {
		if found := (p[i] ^ skip) & mask; found != 0 {
			return i*64 + bits.TrailingZeros64(found)
		}
	}
	return s.end
}

// spans yields the stretches of the set that lie within s.
func (p Pages) spans(s span) iter.Seq[span] {
	return func(yield func(span) bool) {
		for first := p.next(s, 0); first < s.end; {
			end := p.next(span{first, s.end}, ^uint64(0))
			if !yield(span{first, end}) {
				return
			}
			first = p.next(span{end, s.end}, 0)
		}
	}
}
