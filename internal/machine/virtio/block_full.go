package virtio

import (
	"errors"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A guest's file system does not recover from a failed write, and the host's disk is often full
// only until whatever filled it has failed and cleaned up. So a request waits a while for room.
const (
	roomTimeout = 10 * time.Second
	roomRetry   = 100 * time.Millisecond
)

var errAwaitingRoom = errors.New("the request waits for room on the host")

// roomWait leaves a request in its queue, so that a pause or fork does not wait for it.
type roomWait struct {
	wake        func()
	timer       *time.Timer
	first, last time.Time // refusals of the present shortage
	waiting     bool
}

// again reports whether a request that ended with failure is to be served again, and sees to that.
func (w *roomWait) again(failure error) bool {
	w.waiting = false
	if fault.CodeOf(failure) != fault.Exhausted {
		return false
	}
	now := time.Now()
	if now.Sub(w.last) > roomTimeout {
		w.first = now
	}
	w.last, w.waiting = now, now.Sub(w.first) < roomTimeout
	switch {
	case !w.waiting:
	case w.timer == nil:
		w.timer = time.AfterFunc(roomRetry, w.wake)
	default:
		w.timer.Reset(roomRetry)
	}
	return w.waiting
}

// save has a copy look at the waiting request, since the timer stays behind.
func (b *Block) save(state *State) { state.Kicked = b.room.waiting }
