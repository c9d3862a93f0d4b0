package cow

import (
	"math/bits"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
)

// A cluster is the unit of copy-on-write. It matches the guest's page, so that a guest's write
// needs no read. Maps are kept by chunk.
const (
	clusterSize   = 4096
	chunkClusters = 512
	chunkSize     = chunkClusters * clusterSize
)

func clusterFloor(off int64) int64 { return off &^ (clusterSize - 1) }
func clusterCeil(off int64) int64  { return clusterFloor(off + clusterSize - 1) }
func chunkEnd(off int64) int64     { return off&^(chunkSize-1) + chunkSize }

// A chunkMap says which clusters of a chunk a layer holds, and which it has discarded.
// The two never overlap. All other clusters come from the layer's parent.
type chunkMap struct{ data, zero clusterSet }

func (m chunkMap) covered() clusterSet { return m.data.or(m.zero) }

// over returns the map of m stacked on lower.
func (m chunkMap) over(lower chunkMap) chunkMap {
	return chunkMap{lower.data.without(m.zero).or(m.data), lower.zero.without(m.data).or(m.zero)}
}

// A clusterSet has a bit for each cluster of a chunk.
type clusterSet [chunkClusters / 64]uint64

// clusterRange returns the clusters from first up to, but not including, end.
func clusterRange(first, end int64) (s clusterSet) {
	for first < end {
		n := min(64-first%64, end-first)
		s[first/64] = ^uint64(0) >> (64 - n) << (first % 64)
		first += n
	}
	return s
}

// clustersBetween returns the clusters that a byte range within one chunk touches.
func clustersBetween(start, end int64) clusterSet {
	return clusterRange(start%chunkSize/clusterSize, (end-1)%chunkSize/clusterSize+1)
}

// has reports whether the set has the cluster that contains a disk offset.
func (s clusterSet) has(off int64) bool {
	i := off % chunkSize / clusterSize
	return s[i/64]>>(i%64)&1 != 0
}

func (s clusterSet) empty() bool { return s == clusterSet{} }

func (s clusterSet) count() (n int64) {
	for _, word := range s {
		n += int64(bits.OnesCount64(word))
	}
	return n
}

func (s clusterSet) or(t clusterSet) clusterSet {
	for i := range s {
		s[i] |= t[i]
	}
	return s
}

func (s clusterSet) and(t clusterSet) clusterSet {
	for i := range s {
		s[i] &= t[i]
	}
	return s
}

func (s clusterSet) without(t clusterSet) clusterSet {
	for i := range s {
		s[i] &^= t[i]
	}
	return s
}

// appendExtents adds the set's byte ranges within a chunk to list, joining those that touch.
func (s clusterSet) appendExtents(list []Extent, chunk int64) []Extent {
	for i, word := range s {
		for ; word != 0; word &= word - 1 {
			list = extent.Append(list, chunk*chunkSize+int64(i*64+bits.TrailingZeros64(word))*clusterSize, clusterSize)
		}
	}
	return list
}
