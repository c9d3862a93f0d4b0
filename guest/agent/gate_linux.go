package agent

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// wakeTimeout is how long a request waits for the wake that was sent ahead of it.
	wakeTimeout = time.Minute
	// pastSessions is how many ancestors' requests are refused at once. Older ones have long been dealt with.
	pastSessions = 16
)

var errInherited = fault.New(fault.WrongState, "the request was meant for the machine that this one was forked from")

// gate freezes and thaws the workloads, and keeps other requests in step with that.
//
//	running --hold--> held --release (in the parent) or wake (in a copy)--> running
//
// A copy inherits requests that its parent had received but not yet acted on, and drops them in two ways. A control
// request counts only if no newer connection has made one. Any other names its session, which each wake changes.
type gate struct {
	cgroupNamespace int // of all workloads

	mu      sync.Mutex // guards the fields below, and is held while a process is spawned
	changed sync.Cond
	freeze  func(frozen bool) error
	held    bool
	control uint64 // the serial of the newest connection to have made a control request
	session uint64
	past    [pastSessions]uint64
	wakes   int
}

func newGate(memory int64) (*gate, error) {
	if err := makeWorkloadsCgroup(memory); err != nil {
		return nil, err
	}
	fd, err := unix.Open(workloadsCgroup+"/cgroup.freeze", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	// Once the write returns, every workload is marked and interrupted, and stops before it next runs user code.
	// Waiting for the kernel to report them all frozen would only add the time that the slowest disk request takes.
	g := gateWith(func(frozen bool) error {
		value := [1]byte{'0'}
		if frozen {
			value[0] = '1'
		}
		_, err := unix.Pwrite(fd, value[:], 0)
		return os.NewSyscallError("writing cgroup.freeze", err)
	})
	g.cgroupNamespace, err = newCgroupNamespace()
	return g, err
}

func gateWith(freeze func(bool) error) *gate {
	g := &gate{freeze: freeze}
	g.changed.L = &g.mu
	return g
}

func (g *gate) hold(serial uint64) error {
	return g.runControl(serial, func() error { return g.setHeld(true) })
}

func (g *gate) release(serial uint64) error {
	return g.runControl(serial, func() error { return g.setHeld(false) })
}

// wake starts a session, and thaws the workloads after prepare. They are thawed even if that fails: the host hears of
// the failure, and requests that wait here must not hang.
func (g *gate) wake(serial, session uint64, prepare func() error) error {
	return g.runControl(serial, func() error {
		err := prepare()
		g.past[g.wakes%pastSessions], g.session = g.session, session
		g.wakes++
		return cmp.Or(g.setHeld(false), err)
	})
}

func (g *gate) runControl(serial uint64, f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if serial < g.control {
		return errInherited
	}
	g.control = serial
	defer g.changed.Broadcast()
	return f()
}

func (g *gate) setHeld(held bool) error {
	if held != g.held {
		if err := g.freeze(held); err != nil {
			return err
		}
		g.held = held
	}
	return nil
}

// admit waits until session has begun, since a request may overtake its wake. Session zero is always admitted.
func (g *gate) admit(session uint64) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if session == 0 || session == g.session {
		return nil
	}
	late := false
	defer time.AfterFunc(wakeTimeout, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		late = true
		g.changed.Broadcast()
	}).Stop()
	for session != g.session {
		if late || slices.Contains(g.past[:], session) {
			return errInherited
		}
		g.changed.Wait()
	}
	return nil
}

// whileRunning runs spawn at a time when nothing is held, and keeps holds off meanwhile: a child frozen between vfork
// and exec would stop the agent with it. A spawn for a session that ends during the wait is dropped.
func (g *gate) whileRunning(session uint64, spawn func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.held {
		g.changed.Wait()
	}
	if session != 0 && session != g.session {
		return errInherited
	}
	return spawn()
}
