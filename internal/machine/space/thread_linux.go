package space

import (
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// KickSignal is what Thread.Kick sends.
const KickSignal = unix.SIGURG

var longAgo = time.Unix(1, 0)

// thread is the calling side of one mailbox. Replies arrive through Go's poller, so waiting for
// one holds no thread of ours.
type thread struct {
	space  *Space
	offset int
	size   int

	// The calls that made the thread; unset for the control thread.
	origin       *Batch
	tid, eventFD Result

	mu      sync.Mutex // serialises the control thread's batches
	replyFD Int
	reply   syscall.RawConn
	sent    *Batch // started by Send, and not yet waited for
}

// AddThread implements Host. Batches that add threads must not be built concurrently.
func (s *Space) AddThread(b *Batch) Thread {
	const flags = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND |
		unix.CLONE_THREAD | unix.CLONE_SYSVSEM
	t := &thread{space: s, offset: s.threads % maxThreads * threadBoxSize, size: threadBoxSize, origin: b}
	s.threads++
	t.eventFD = AddEventFD(b)
	t.tid = b.Call("start a thread", unix.SYS_CLONE,
		Int(flags), Int(0), Int(0), Int(0), Int(0), Int(mailboxesAddress+t.offset))
	return t
}

// AddEventFD appends a call that makes a non-blocking eventfd.
func AddEventFD(b *Batch) Result {
	return b.Call("create an eventfd", unix.SYS_EVENTFD2, Int(0), Int(unix.EFD_NONBLOCK|unix.EFD_CLOEXEC))
}

// withBox calls use while the mailbox cannot be unmapped.
func (t *thread) withBox(use func(box []byte) error) error {
	return t.space.whileOpen(func() error { return use(t.space.boxes[t.offset:][:t.size]) })
}

func (t *thread) Start(b *Batch) error {
	if t.origin != nil {
		t.replyFD = t.origin.Value(t.eventFD)
	}
	return t.withBox(func(box []byte) error { return t.post(b, box) })
}

func (t *thread) post(b *Batch, box []byte) error {
	if err := b.encode(box, uint64(mailboxesAddress+t.offset)); err != nil {
		return err
	}
	le.PutUint32(box[boxReplyFD:], uint32(t.replyFD))
	busy := busyFlag(box)
	busy.Store(1)
	wake(busy)
	return nil
}

func (t *thread) Wait(b *Batch) error {
	if t.reply == nil {
		if err := t.listen(); err != nil {
			return err
		}
	}
	var result error
	finished := func(uintptr) (done bool) {
		done = true
		result = t.withBox(func(box []byte) error {
			if done = busyFlag(box).Load() == 0; !done {
				return nil
			}
			return b.decode(box)
		})
		return done
	}
	// The poller is edge-triggered and each write is an edge, so the eventfd is never read.
	if t.reply.Read(finished) != nil {
		_ = t.withBox(b.decode) // calls made before the end may have left something to clean up
		return t.space.Err()
	}
	return result
}

func (t *thread) listen() error {
	fd, err := t.space.Take(t.replyFD)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "space replies")
	if err := t.space.closeAtEnd(file); err != nil {
		return err
	}
	t.reply, err = file.SyscallConn()
	return err
}

func (t *thread) Kick() {
	// A thread that cannot be signalled has ended, and Wait reports that.
	_ = t.space.whileOpen(func() error { return unix.Tgkill(t.space.pid, int(t.origin.Value(t.tid)), KickSignal) })
}

// Run implements Host.
func (s *Space) Run(b *Batch) error {
	s.control.mu.Lock()
	defer s.control.mu.Unlock()
	if err := s.startOnControl(b); err != nil {
		return err
	}
	return s.control.Wait(b)
}

// Send implements Host.
func (s *Space) Send(b *Batch) error {
	s.control.mu.Lock()
	defer s.control.mu.Unlock()
	if err := s.startOnControl(b); err != nil {
		return err
	}
	s.control.sent = b
	return nil
}

func (s *Space) startOnControl(b *Batch) error {
	if err := s.Err(); err != nil {
		return err
	}
	if sent := s.control.sent; sent != nil {
		s.control.sent = nil
		if err := s.control.Wait(sent); err != nil {
			s.end(err)
			return err
		}
	}
	return s.control.Start(b)
}
