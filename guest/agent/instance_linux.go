package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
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
	account account // spec.User's

	work   chan func()   // for the thread; never closed
	exited chan struct{} // closed by reap
}

func startInstance(spec agentproto.Container, gate *gate) (*instance, error) {
	in := &instance{spec: spec, gate: gate, work: make(chan func()), exited: make(chan struct{})}
	var err error
	// The prefix keeps an id from clashing with the name of a control file.
	if in.cgroups, err = newCgroupPool(workloadsCgroup + "/container-" + spec.ID); err != nil {
		return nil, err
	}
	if in.init, err = startInit(spec); err != nil {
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

func startInit(spec agentproto.Container) (*child, error) {
	initStderr, stderr, err := pipe(true)
	if err != nil {
		return nil, err
	}
	defer initStderr.Close()
	null, err := openNull()
	if err != nil {
		unix.Close(stderr)
		return nil, err
	}
	args := []string{initName, imageDir(spec.Slot), containerDir(spec.ID)}
	init, err := startChild("/proc/self/exe", args, &syscall.ProcAttr{
		Env:   []string{"GOMAXPROCS=1", "GOGC=off"},
		Files: []uintptr{uintptr(null), uintptr(null), uintptr(stderr)},
		Sys:   &syscall.SysProcAttr{Cloneflags: containerNamespaces, Setsid: true},
	})
	unix.Close(null)
	unix.Close(stderr)
	if err != nil {
		return nil, err
	}
	if message, _ := io.ReadAll(initStderr); len(message) > 0 {
		init.wait()
		_, reason, _ := strings.Cut(strings.TrimSpace(string(message)), ": ")
		if strings.HasSuffix(reason, unix.ENOSPC.Error()) {
			return nil, fault.New(fault.Exhausted, "%s", reason)
		}
		return nil, errors.New(reason)
	}
	return init, nil
}

// startThread starts the thread, and prepares what commands take for granted.
func (in *instance) startThread() error {
	joined := make(chan error)
	go func() {
		err := in.join(containerNamespaces)
		if err == nil {
			const usualSlack = 50_000 // commands inherit this thread's, in nanoseconds
			err = unix.Prctl(unix.PR_SET_TIMERSLACK, usualSlack, 0, 0, 0)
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
	return in.onThread(func() (err error) {
		if in.account, err = lookUpAccount(in.spec.User); err != nil {
			return err
		}
		return makeFolders(resolve(in.spec.Dir), in.account)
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
func (in *instance) kill() {
	_ = control(in.init.pidfd, func(fd int) error { return unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0) })
}

// reap waits until the init, and so the whole container, has gone.
func (in *instance) reap() {
	in.init.wait()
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
