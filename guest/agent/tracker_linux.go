package agent

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// maxEvents keeps the kernel's queue, and the journal made from it, to a few percent of RAM.
func maxEvents(memory int64) int64 { return min(max(memory>>13, 16<<10), 1<<20) }

// tracker records which names on the data disk change, and so covers the workspace and every container's upper layer.
// It costs two system calls to start. Events stay queued in the kernel, which merges repeats, until someone asks.
type tracker struct{ recording atomic.Pointer[recording] }

type recording struct {
	err   error // why it could not start
	since unix.Timespec

	mu      sync.Mutex // guards the fields below
	fd      int        // -1 once stopped
	journal *journal
}

func (t *tracker) start() {
	const (
		flags  = unix.FAN_CLASS_NOTIF | unix.FAN_CLOEXEC | unix.FAN_NONBLOCK
		report = unix.FAN_REPORT_DFID_NAME_TARGET | unix.FAN_REPORT_TID
		events = unix.FAN_CREATE | unix.FAN_DELETE | unix.FAN_RENAME | unix.FAN_MOVE_SELF | unix.FAN_MODIFY |
			unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE | unix.FAN_ONDIR
	)
	r := &recording{}
	if r.fd, r.err = unix.FanotifyInit(flags|report, unix.O_RDONLY); r.err == nil {
		r.err = unix.FanotifyMark(r.fd, unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, events, unix.AT_FDCWD, workspaceDir)
	}
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &r.since) // the clock that file times come from
	t.recording.Store(r)
}

func (t *tracker) stop() {
	if r := t.recording.Swap(nil); r != nil {
		go r.close() // takes a grace period, which a wake must not wait for
	}
}

func (r *recording) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.fd >= 0 {
		unix.Close(r.fd)
	}
	r.fd, r.journal = -1, nil
}

var errNotTracking = fault.New(fault.WrongState, "changes are not being recorded in this sandbox")

// read brings the journal up to date and shows it to f.
func (t *tracker) read(f func(j *journal, since unix.Timespec) error) error {
	r := t.recording.Load()
	if r == nil {
		return errNotTracking
	}
	if r.err != nil {
		return fault.New(fault.Unavailable, "the guest's kernel cannot record changes with fanotify: %w", r.err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.fd < 0 {
		return errNotTracking
	}
	if r.journal == nil {
		r.journal = newJournal()
	}
	if err := r.drain(); err != nil {
		return fmt.Errorf("reading the record of changes: %w", err)
	}
	return f(r.journal, r.since)
}

func (r *recording) drain() error {
	// Stopping at what is queued now keeps a busy workload from making this endless. The kernel counts only headers.
	queued, err := unix.IoctlGetInt(r.fd, unix.TIOCINQ)
	if err != nil {
		return err
	}
	buffer := make([]byte, 16<<10)
	for left := queued / unix.FAN_EVENT_METADATA_LEN; left > 0; {
		n, err := unix.Read(r.fd, buffer)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return os.NewSyscallError("read", err)
		}
		for rest := buffer[:n]; len(rest) > 0; left-- {
			var e event
			if e, rest, err = parseEvent(rest); err != nil {
				return err
			}
			r.journal.add(e)
		}
	}
	return nil
}
