// Package pace makes the saves that nobody waits for give way to commands, on a host that has no core to spare.
//
// The scheduler cannot do that. A save shares its process with the guests' devices, so at a lower priority it would
// hold those up, and at the same one each of their requests waits out its time slice.
package pace

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
)

const (
	// A save that gives way works for one part in so many of the time.
	share = 16
	// It works for at least minSlice, and rests for at most maxRest.
	minSlice, maxRest = 2 * time.Millisecond, time.Second
	// While it rests, it looks this often for the end of the reason.
	recheck = 20 * time.Millisecond
)

// A Pacer counts the work under way. It holds no locks.
type Pacer struct {
	Cores int

	working, waiting atomic.Int64
}

// Work counts a command or a fork until done is called.
func (p *Pacer) Work() (done func()) { return count(&p.working) }

// Hurry lets every save run at full speed until done is called. It is for whoever waits for one, or queues behind one.
func (p *Pacer) Hurry() (done func()) { return count(&p.waiting) }

func count(n *atomic.Int64) func() {
	n.Add(1)
	return func() { n.Add(-1) }
}

// contended takes a command to need two cores, as a sandbox has by default.
func (p *Pacer) contended() bool {
	return p.waiting.Load() == 0 && 2*p.working.Load() >= int64(p.Cores)
}

// Pace returns data for one save to read. Its reads wait while the save should rest.
func (p *Pacer) Pace(ctx context.Context, data cow.Sparse) cow.Sparse {
	return &paced{Sparse: data, pacer: p, ctx: ctx}
}

type paced struct {
	cow.Sparse
	pacer *Pacer
	ctx   context.Context
	since time.Time // when this slice of work began
}

func (d *paced) ReadAt(p []byte, offset int64) (int, error) {
	if d.since.IsZero() {
		d.since = time.Now()
	} else if worked := time.Since(d.since); worked >= minSlice {
		rest := min((share-1)*worked, maxRest)
		for end := time.Now().Add(rest); d.pacer.contended() && d.ctx.Err() == nil && time.Now().Before(end); {
			time.Sleep(min(recheck, time.Until(end)))
		}
		d.since = time.Now()
	}
	return d.Sparse.ReadAt(p, offset)
}
