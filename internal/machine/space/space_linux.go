package space

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

var (
	errClosed = fault.New(fault.WrongState, "the machine's memory is closed")
	errKilled = fault.New(fault.GuestFailed,
		"the process that held the machine's memory was killed; the host may have run out of memory")
)

// Space is one helper process.
type Space struct {
	pid       int
	mailboxFD Int
	control   thread
	threads   int

	connect sync.Once     // guards the next three fields
	pidfd   int           // owned by watch
	boxes   []byte        // the shared mailboxes
	exited  chan struct{} // nil if nothing watches the process

	// mu is held for reading around each use of pid, pidfd and boxes. The process is reaped
	// only after closed is set, so no call can reach a later owner of the pid.
	mu     sync.RWMutex
	closed bool

	ending  sync.Mutex // guards cause and replies; taken last
	cause   error
	replies []*os.File
	done    chan struct{}
}

func newSpace(pid int, mailboxFD, replyFD Int) *Space {
	s := &Space{pid: pid, mailboxFD: mailboxFD, pidfd: -1, done: make(chan struct{})}
	s.control = thread{space: s, offset: controlBoxOffset, size: mailboxesSize - controlBoxOffset, replyFD: replyFD}
	return s
}

// Clone has the host kernel copy the space, sharing its memory until either side writes.
// It returns as soon as the copy exists. The copy holds this space's descriptors until its
// first use, so call at least Err on it soon.
func (s *Space) Clone() (*Space, error) {
	const flags = unix.CLONE_PARENT | unix.CLONE_PARENT_SETTID | uint64(unix.SIGCHLD)
	var b Batch
	// Every call is only tried, so that the descriptors are closed whatever fails.
	boxes, size, reply := addMailboxes(&b)
	// The kernel stores the pid itself, so it is known even if this space is killed meanwhile.
	pid := b.Reserve(4)
	clone := b.Try("clone the machine's memory", unix.SYS_CLONE, Int(flags), Int(0), pid, Int(0), Int(ownPID), boxes)
	b.Try("close", unix.SYS_CLOSE, boxes)
	b.Try("close", unix.SYS_CLOSE, reply)

	err := errors.Join(s.Run(&b), b.Err(boxes), b.Err(size), b.Err(reply), b.Err(clone))
	child := newSpace(int(le.Uint32(b.Bytes(pid))), b.Value(boxes), b.Value(reply))
	if err == nil {
		return child, nil
	}
	if child.pid > 0 {
		child.Close()
	}
	if errors.Is(err, unix.EAGAIN) {
		err = fault.New(fault.Exhausted, "%w; raise the limit on processes (ulimit -u, or the cgroup's pids.max)", err)
	}
	return nil, err
}

// addMailboxes appends calls that try to make a new space's descriptors.
func addMailboxes(b *Batch) (boxes, size, reply Result) {
	boxes = b.Try("create a mailbox", unix.SYS_MEMFD_CREATE, b.Put([]byte(mailboxName+"\x00")), Int(unix.MFD_CLOEXEC))
	size = b.Try("size a mailbox", unix.SYS_FTRUNCATE, boxes, Int(mailboxesSize))
	reply = AddEventFD(b)
	b.calls[reply].mayFail = true
	return boxes, size, reply
}

var ownPID = os.Getpid()

// attach maps the mailboxes, watches the process and has it drop inherited descriptors.
func (s *Space) attach() (err error) {
	if s.pidfd, err = unix.PidfdOpen(s.pid, unix.PIDFD_NONBLOCK); err != nil {
		return fmt.Errorf("open a pidfd (Linux 5.10 or later is needed): %w", err)
	}
	s.exited = make(chan struct{})
	go s.watch(os.NewFile(uintptr(s.pidfd), "space"))
	fd, err := s.take(s.mailboxFD)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if s.boxes, err = unix.Mmap(fd, 0, mailboxesSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return fmt.Errorf("map a mailbox: %w", err)
	}
	b, reply := new(Batch), s.control.replyFD
	if reply > deviceFD+1 {
		b.Call("close inherited descriptors", unix.SYS_CLOSE_RANGE, Int(deviceFD+1), reply-1)
	}
	b.Call("close inherited descriptors", unix.SYS_CLOSE_RANGE, reply+1, Int(math.MaxUint32))
	s.control.sent = b
	return s.control.post(b, s.boxes[controlBoxOffset:])
}

// watch ends the space when its process exits, and closes pidfd once the space is closed.
func (s *Space) watch(pidfd *os.File) {
	if conn, err := pidfd.SyscallConn(); err == nil {
		_ = conn.Read(func(fd uintptr) bool { // only a Close of pidfd could fail this
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return ready > 0
		})
	}
	s.end(errKilled)
	s.exited <- struct{}{} // received by Close, after the last use of pidfd
	pidfd.Close()
	close(s.exited)
}

// end records why the space is unusable, kills it and wakes everything that waits for it.
func (s *Space) end(cause error) {
	s.ending.Lock()
	defer s.ending.Unlock()
	if s.cause != nil {
		return
	}
	s.cause = cause
	_ = unix.Kill(s.pid, unix.SIGKILL) // not reaped yet, so the pid is still ours
	for _, file := range s.replies {
		// Close would wait for a reader, which may itself be waiting for our locks.
		_ = file.SetReadDeadline(longAgo)
	}
	close(s.done)
}

func (s *Space) closeAtEnd(file *os.File) error {
	s.ending.Lock()
	defer s.ending.Unlock()
	if s.cause != nil {
		file.Close()
		return s.cause
	}
	s.replies = append(s.replies, file)
	return nil
}

// Err returns why the space has ended, or nil if it works.
func (s *Space) Err() error {
	s.connect.Do(func() {
		if err := s.attach(); err != nil {
			s.end(err)
		}
	})
	s.ending.Lock()
	defer s.ending.Unlock()
	return s.cause
}

// Done is closed when the space has ended.
func (s *Space) Done() <-chan struct{} {
	_ = s.Err() // starts the watch
	return s.done
}

func (s *Space) whileOpen(use func() error) error {
	err := s.Err()
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.closed || s.boxes == nil {
		return cmp.Or(err, errClosed)
	}
	if err = use(); errors.Is(err, unix.ESRCH) {
		return errKilled
	}
	return err
}

// Device implements Host.
func (s *Space) Device() Int { return deviceFD }

// Take implements Host.
func (s *Space) Take(fd Int) (own int, err error) {
	err = s.whileOpen(func() error {
		own, err = s.take(fd)
		return err
	})
	return own, err
}

func (s *Space) take(fd Int) (int, error) {
	own, err := unix.PidfdGetfd(s.pidfd, int(fd), 0)
	switch {
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.ENOSYS):
		return -1, fmt.Errorf("%w: pidfd_getfd: %w (see kernel.yama.ptrace_scope; "+
			"in a container, --cap-add SYS_PTRACE has the seccomp profile allow it)", ErrNotAllowed, err)
	case errors.Is(err, unix.EBADF), errors.Is(err, unix.ESRCH):
		return -1, errKilled
	case err != nil:
		return -1, fmt.Errorf("pidfd_getfd: %w", err)
	}
	return own, nil
}

// Close kills the process and returns once it is gone.
func (s *Space) Close() {
	s.connect.Do(func() {})
	s.end(errClosed)
	s.mu.Lock()
	first := !s.closed
	s.closed = true
	s.mu.Unlock()
	if !first {
		return
	}
	if s.exited != nil {
		for range s.exited {
		}
	}
	for {
		if _, err := unix.Wait4(s.pid, nil, unix.WALL, nil); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	for _, file := range s.replies {
		file.Close()
	}
	if s.boxes != nil {
		_ = unix.Munmap(s.boxes) // our own mapping
	}
}
