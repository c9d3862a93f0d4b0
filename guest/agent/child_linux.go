package agent

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// child is a process that the agent started. The agent has no others: orphans go to their container's init.
type child struct {
	pid   int
	pidfd *os.File
	// wait reaps the child, and returns its exit code as a shell would.
	wait func() int
	// killedFor is the signal that a SIGKILL stood in for.
	killedFor atomic.Int32
}

func startChild(program string, args []string, attr *syscall.ProcAttr) (*child, error) {
	pidfd := -1
	attr.Sys.PidFD = &pidfd
	pid, err := syscall.ForkExec(program, args, attr)
	if err != nil {
		return nil, err
	}
	// Made non-blocking, the pidfd joins the runtime's poller, and waiting ties up no thread.
	_, _ = unix.FcntlInt(uintptr(pidfd), unix.F_SETFL, unix.O_NONBLOCK)
	c := &child{pid: pid, pidfd: os.NewFile(uintptr(pidfd), "pidfd")}
	c.wait = sync.OnceValue(c.reap)
	return c, nil
}

// signal does nothing to a child that has gone.
func (c *child) signal(sig unix.Signal) {
	_ = control(c.pidfd, func(fd int) error { return unix.PidfdSendSignal(fd, sig, nil, 0) })
}

func (c *child) reap() int {
	defer c.pidfd.Close()
	var status unix.WaitStatus
	reaped := func(options int) bool {
		pid, err := unix.Wait4(c.pid, &status, options, nil)
		return pid == c.pid || err != nil && !errors.Is(err, unix.EINTR)
	}
	raw, err := c.pidfd.SyscallConn()
	if err != nil || raw.Read(func(uintptr) bool { return reaped(unix.WNOHANG) }) != nil {
		// The poller had no memory for the pidfd.
		for done := false; !done; {
			done = reaped(0)
		}
	}
	if status.Signaled() {
		return 128 + cmp.Or(int(c.killedFor.Load()), int(status.Signal()))
	}
	return status.ExitStatus()
}

// pipe returns a pollable end for the agent, and a blocking one for a child.
func pipe(agentReads bool) (ours *os.File, theirs int, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, -1, os.NewSyscallError("pipe", err)
	}
	if !agentReads {
		ends[0], ends[1] = ends[1], ends[0]
	}
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETFL, unix.O_NONBLOCK) // cannot fail on a new pipe
	return os.NewFile(uintptr(ends[0]), "pipe"), ends[1], nil
}

func openNull() (int, error) {
	fd, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	return fd, os.NewSyscallError("opening "+os.DevNull, err)
}
