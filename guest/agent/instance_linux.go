package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const containerNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC

var errExited = fault.New(fault.WrongState, "the container has exited")

// instance is one run of a container: its namespaces, kept alive by an init, and a thread of the agent that lives in
// them. Commands are spawned from that thread, so each costs one vfork and one exec.
type instance struct {
	spec    agentproto.Container
	gate    *gate
	init    *child
	cgroups *cgroupPool
	account atomic.Pointer[knownAccount] // spec.User's

	orders  *os.File // to the init; nil in the main container, where that is never replaced
	hasMain atomic.Bool

	work   chan func()   // for the thread; never closed
	exited chan struct{} // closed by reap
}

func startInstance(spec agentproto.Container, gate *gate) (*instance, error) {
	in := &instance{spec: spec, gate: gate, work: make(chan func()), exited: make(chan struct{})}
	var err error
	if in.cgroups, err = newCgroupPool(containerCgroups + spec.ID); err != nil {
		return nil, err
	}
	if err = in.startInit(); err != nil {
		in.orders.Close()
		in.cgroups.close()
		return nil, fmt.Errorf("starting container %s: %w", spec.ID, err)
	}
	if err := in.startThread(); err != nil {
		in.kill()
		in.reap()
		return nil, err
	}
	return in, nil
}

func (in *instance) startInit() error {
	null, err := openNull()
	if err != nil {
		return err
	}
	defer unix.Close(null)
	orders := null
	if in.spec.ID != agentproto.MainContainer {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("socketpair", err)
		}
		defer unix.Close(pair[1])
		in.orders, orders = os.NewFile(uintptr(pair[0]), "orders"), pair[1]
	}
	initStderr, stderr, err := pipe(true)
	if err != nil {
		return err
	}
	defer initStderr.Close()
	args := []string{initName, imageDir(in.spec.Slot), containerDir(in.spec.ID), in.spec.WorkspaceAlias}
	in.init, err = startChild("/proc/self/exe", args, &syscall.ProcAttr{
		Env:   []string{"GOMAXPROCS=1", "GOGC=off"},
		Files: []uintptr{uintptr(null), uintptr(null), uintptr(stderr), orderSocket: uintptr(orders)},
		Sys:   &syscall.SysProcAttr{Cloneflags: containerNamespaces, Setsid: true},
	})
	unix.Close(stderr)
	if err != nil {
		return err
	}
	if message, _ := io.ReadAll(initStderr); len(message) > 0 {
		in.init.wait()
		_, reason, _ := strings.Cut(strings.TrimSpace(string(message)), ": ")
		if strings.HasSuffix(reason, unix.ENOSPC.Error()) {
			return fault.New(fault.Exhausted, "%s", reason)
		}
		return errors.New(reason)
	}
	return nil
}

// usualTimerSlack is what commands get, in nanoseconds.
const usualTimerSlack = 50_000

// startThread starts the thread, and prepares what commands take for granted.
func (in *instance) startThread() error {
	joined := make(chan error)
	go func() {
		err := in.join(containerNamespaces)
		if err == nil {
			err = errors.Join( // commands inherit both from this thread
				unix.Prctl(unix.PR_SET_TIMERSLACK, usualTimerSlack, 0, 0, 0),
				unix.Setns(in.gate.cgroupNamespace, unix.CLONE_NEWCGROUP),
			)
		}
		joined <- err
		for err == nil {
			select {
			case f := <-in.work:
				f()
			case <-in.exited:
				return
			}
		}
	}()
	if err := <-joined; err != nil {
		return err
	}
	return in.onThread(func() error {
		user, err := in.currentAccount()
		if err != nil {
			return err
		}
		return makeFolders(resolve(in.spec.Dir), user)
	})
}

// join moves the calling goroutine into the container for good. Its thread ends when it does.
func (in *instance) join(namespaces int) error {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	err := control(in.init.pidfd, func(fd int) error { return unix.Setns(fd, namespaces) })
	if errors.Is(err, unix.ESRCH) || errors.Is(err, os.ErrClosed) {
		return errExited
	}
	return os.NewSyscallError("setns", err)
}

// onThread runs f, which must be brief, on the container's thread.
func (in *instance) onThread(f func() error) error {
	result := make(chan error, 1)
	select {
	case in.work <- func() { result <- recovering(f) }:
		return <-result
	case <-in.exited:
		return errExited
	}
}

// inside runs f, for as long as it likes, on a new thread that has the container's view of the file system.
func (in *instance) inside(f func() error) error {
	result := make(chan error, 1)
	go func() {
		err := in.join(unix.CLONE_NEWNS)
		if err == nil {
			err = recovering(f)
		}
		result <- err
	}()
	return <-result
}

// adoptHostname gives the container the guest's host name.
func (in *instance) adoptHostname() error {
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	return in.onThread(func() error { return unix.Sethostname([]byte(name)) })
}

// kill ends the init, and the kernel then ends every other process of its namespace. It may have gone already.
func (in *instance) kill() { in.init.signal(unix.SIGKILL) }

// reap waits until the init, and so the whole container, has gone.
func (in *instance) reap() {
	in.init.wait()
	in.orders.Close()
	close(in.exited)
	in.cgroups.close()
}

// recovering turns a panic into an error. If PID 1 died, the user would lose the whole machine over one request.
func recovering(f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fault.New(fault.Internal, "the guest agent failed: %v", p)
		}
	}()
	return f()
}
