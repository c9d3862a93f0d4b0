package agent

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// collectEvery is the number of requests whose garbage, a few KiB each, is left to lie.
const collectEvery = 256

// heap decides when garbage is collected. Left to itself the runtime would collect every two minutes in an idle guest,
// and so unshare the agent's pages in every fork.
type heap struct {
	requests atomic.Int64
	mu       sync.Mutex // guards bulkJobs
	bulkJobs int
}

func (h *heap) start(memory int64) {
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(max(memory/8, 32<<20))
	debug.FreeOSMemory()
}

// served notes that a request is over.
func (h *heap) served() {
	if h.requests.Add(1)%collectEvery == 0 {
		runtime.GC()
	}
}

// bulk lets the collector run as usual until done is called, for work that allocates for each of many files.
func (h *heap) bulk() (done func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.bulkJobs++; h.bulkJobs == 1 {
		debug.SetGCPercent(100)
	}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.bulkJobs--; h.bulkJobs == 0 {
			debug.SetGCPercent(-1)
		}
	}
}
