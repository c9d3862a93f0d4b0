package space

import (
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// The ioctls of <linux/kvm.h> that make a descriptor.
const (
	kvmCreateVM     = 0xae01
	kvmCreateVCPU   = 0xae41
	kvmCreateDevice = 0xc00caee0 // returns it in the second word of its argument
)

// Local is a Host that makes its calls in this process. No exit cleans up after it, so it keeps
// a list of the descriptors that they make. Lock order: control, then mu.
type Local struct {
	device *os.File
	failed func(error)

	control sync.Mutex            // serialises the control thread's batches
	cause   atomic.Pointer[error] // set once, under mu
	users   sync.WaitGroup        // joined under mu, before cause is set

	mu      sync.Mutex // guards the rest
	fds     map[int]bool
	threads []*localThread
}

// NewLocal makes a host that offers device, which may be nil. If a batch that was sent ends the
// host, failed is told why.
func NewLocal(device *os.File, failed func(error)) *Local {
	return &Local{device: device, failed: failed, fds: map[int]bool{}}
}

// EndedLocal makes a host on which everything fails with cause.
func EndedLocal(cause error) *Local {
	l := new(Local)
	l.end(cause)
	return l
}

func (l *Local) err() error {
	if cause := l.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// enter keeps the descriptors open until users.Done is called.
func (l *Local) enter() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.err()
	if err == nil {
		l.users.Add(1)
	}
	return err
}

// Run implements Host.
func (l *Local) Run(b *Batch) error {
	if err := l.enter(); err != nil {
		return err
	}
	defer l.users.Done()
	l.control.Lock()
	defer l.control.Unlock()
	return l.execute(b)
}

// Send implements Host. Making the calls at once is quicker than handing them over.
func (l *Local) Send(b *Batch) error {
	err := l.Run(b)
	if err != nil && l.end(err) {
		l.failed(err)
	}
	return err
}

func (l *Local) execute(b *Batch) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	base := pinData(&pins, b.data)
	for _, p := range b.pointers {
		le.PutUint64(b.data[p.at:], uint64(base)+uint64(p.to))
	}
	for i := 0; i < len(b.calls); i++ {
		// Checked before each call, since an earlier one may have drained the kick from end.
		if err := l.err(); err != nil {
			return err
		}
		c := &b.calls[i]
		var args [6]uintptr
		for n, arg := range c.args {
			switch c.kinds[n] {
			case plainValue:
				args[n] = uintptr(arg)
			case bufferOffset:
				args[n] = base + uintptr(arg)
			case callIndex:
				args[n] = uintptr(b.calls[arg].result)
			}
		}
		if c.number == unix.SYS_CLOSE {
			l.own(int(args[0]), false)
		}
		result, _, errno := unix.Syscall6(c.number, args[0], args[1], args[2], args[3], args[4], args[5])
		c.result = -int64(errno)
		switch {
		case errno == 0:
			c.result = int64(result)
			l.noteDescriptor(b, c, uint32(args[1]))
		case c.mayFail:
		case errno == unix.EINTR:
			i--
		default:
			return b.Err(Result(i))
		}
	}
	return nil
}

func (l *Local) noteDescriptor(b *Batch, c *call, request uint32) {
	isIoctl := c.number == unix.SYS_IOCTL
	switch {
	case c.number == unix.SYS_EVENTFD2, c.number == unix.SYS_MEMFD_CREATE,
		isIoctl && (request == kvmCreateVM || request == kvmCreateVCPU):
		l.own(int(c.result), true)
	case isIoctl && request == kvmCreateDevice:
		const testOnly = 1 // KVM_CREATE_DEVICE_TEST
		if device := c.args[2]; c.kinds[2] == bufferOffset && le.Uint32(b.data[device+8:])&testOnly == 0 {
			l.own(int(le.Uint32(b.data[device+4:])), true)
		}
	}
}

func (l *Local) own(fd int, owned bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fds[fd] = owned
}

// Device implements Host.
func (l *Local) Device() Int {
	if l.device == nil {
		return math.MaxUint64
	}
	return Int(l.device.Fd())
}

// Take implements Host.
func (l *Local) Take(fd Int) (int, error) {
	if err := l.enter(); err != nil {
		return -1, err
	}
	defer l.users.Done()
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	return own, os.NewSyscallError("duplicate a descriptor", err)
}

// end stops the threads, and reports whether it was the first to.
func (l *Local) end(cause error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.cause.CompareAndSwap(nil, &cause) {
		return false
	}
	for _, t := range l.threads {
		close(t.work)
		t.kick()
	}
	return true
}

// Close returns once the threads have stopped and the descriptors are closed.
func (l *Local) Close() {
	l.end(errClosed)
	l.users.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	for fd, owned := range l.fds {
		if owned {
			unix.Close(fd)
		}
	}
	clear(l.fds)
}
