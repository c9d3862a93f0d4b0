package space

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// localThread is a goroutine that is locked to its thread, with KickSignal blocked.
//
// Go's runtime uses the same signal to preempt. Here that only interrupts a call as a kick would,
// and the goroutine runs too little Go code to need preempting.
type localThread struct {
	host    *Local
	tid     int // 0 until the first Start; guarded by host.mu
	work    chan *Batch
	results chan error
}

// AddThread implements Host. It needs no call, and the thread is made when it is first started.
func (l *Local) AddThread(*Batch) Thread {
	return &localThread{host: l, work: make(chan *Batch, 1), results: make(chan error, 1)}
}

func (t *localThread) Start(b *Batch) error {
	l := t.host
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.err(); err != nil {
		return err
	}
	t.work <- b
	if t.tid == 0 {
		ready := make(chan int, 1)
		l.users.Go(func() { t.serve(ready) })
		t.tid, l.threads = <-ready, append(l.threads, t)
	}
	return nil
}

func (t *localThread) serve(ready chan<- int) {
	// The thread goes back to the runtime: its exit would kill any child process that another
	// goroutine had started on it with a death signal.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	tid := unix.Gettid()
	kicks := unix.Sigset_t{Val: [16]uint64{1 << (KickSignal - 1)}}
	var before unix.Sigset_t
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &kicks, &before) // valid arguments cannot fail
	ready <- tid
	for b := range t.work {
		t.results <- t.host.execute(b)
	}
	// The runtime sends no second request to preempt until its handler has seen the first, which a
	// batch may have drained.
	_ = unix.Tgkill(ownPID, tid, KickSignal)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
}

func (t *localThread) Wait(*Batch) error { return <-t.results }

func (t *localThread) Kick() {
	t.host.mu.Lock()
	defer t.host.mu.Unlock()
	if t.tid != 0 && t.host.err() == nil {
		t.kick()
	}
}

// kick does no harm if the runtime has the thread back, since it ignores a stray signal.
func (t *localThread) kick() { _ = unix.Tgkill(ownPID, t.tid, KickSignal) }
