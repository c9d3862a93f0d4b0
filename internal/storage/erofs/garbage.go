package erofs

import (
	"runtime"
	"runtime/metrics"
)

const (
	largeTree  = 1 << 17 // names
	maxGarbage = 16 << 20
)

type garbage struct {
	calls     int
	allocated uint64 // by the process, at the last collection
}

// LimitGarbage should be called for each entry read. Left alone, the collector lets garbage grow as
// large as the live heap, which would double the cost of a large tree.
func (t *Tree) LimitGarbage() {
	if t.garbage.calls++; t.count < largeTree || t.garbage.calls%8 != 0 {
		return
	}
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	if allocated := sample[0].Value.Uint64(); allocated-t.garbage.allocated > maxGarbage {
		t.garbage.allocated = allocated
		runtime.GC()
	}
}
