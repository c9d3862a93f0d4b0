package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Exit codes, as in a shell and in timeout(1).
const (
	exitTimedOut  = 124
	exitCannotRun = 126
	exitNotFound  = 127
)

// startError is a failure that a shell would report with an exit code.
type startError struct {
	code    int
	message string
}

func (e *startError) Error() string { return e.message }

// process is a running command.
type process struct {
	child   *child
	isMain  bool // the container's PID 1
	streams streams
	pool    *cgroupPool
	started time.Time
	timer   *time.Timer

	mu       sync.Mutex // guards the fields below
	cgroup   *cgroup    // nil once it may belong to another command
	killed   bool
	timedOut bool
}

// spawn starts a command. Unless session is zero, the command is dropped if the machine turns out to be a later fork.
func (in *instance) spawn(cmd *agentproto.Command, session uint64) (*process, error) {
	if err := checkCommand(cmd.Args, cmd.Env); err != nil {
		return nil, err
	}
	p := &process{pool: in.cgroups}
	var err error
	if p.cgroup, err = in.cgroups.take(); err != nil {
		return nil, err
	}
	err = in.gate.whileRunning(session, func() error {
		return in.onThread(func() error { return in.launch(cmd, p) })
	})
	if err != nil {
		p.streams.close()
		p.release()
		return nil, err
	}
	if cmd.Timeout > 0 {
		p.timer = time.AfterFunc(cmd.Timeout, p.expire)
	}
	return p, nil
}

func checkCommand(args, env []string) error {
	if len(args) == 0 {
		return fault.New(fault.Invalid, "there is no command to run")
	}
	hasNUL := func(s string) bool { return strings.ContainsRune(s, 0) }
	if slices.ContainsFunc(args, hasNUL) || slices.ContainsFunc(env, hasNUL) {
		return fault.New(fault.Invalid, "a command's arguments and environment cannot hold a NUL byte")
	}
	return nil
}

// launch runs on the container's thread.
func (in *instance) launch(cmd *agentproto.Command, p *process) (err error) {
	var user account
	if cmd.User == "" {
		user, err = in.currentAccount()
	} else {
		user, err = lookUpAccount(cmd.User)
	}
	if err != nil {
		return err
	}
	dir := resolve(cmp.Or(cmd.Dir, in.spec.Dir))
	defaults := []string{defaultPath, "HOME=" + user.home}
	if hostname, err := os.Hostname(); err == nil {
		defaults = append(defaults, "HOSTNAME="+hostname)
	}
	if cmd.Terminal {
		defaults = append(defaults, "TERM=xterm")
	}
	env := mergeEnv(defaults, in.spec.Env, cmd.Env)
	program, err := findProgram(cmd.Args[0], strings.TrimPrefix(env[0], "PATH="), dir)
	if err != nil {
		return explainStart(cmd.Args[0], dir, err)
	}
	theirs, err := p.streams.open(cmd, user)
	defer closeAll(theirs)
	if err != nil {
		return err
	}
	p.started = time.Now()
	attr := &syscall.ProcAttr{
		Dir: dir, Env: env, Files: []uintptr{uintptr(theirs[0]), uintptr(theirs[1]), uintptr(theirs[2])},
		Sys: &syscall.SysProcAttr{
			Setsid: true, Setctty: p.streams.terminal != nil, UseCgroupFD: true, CgroupFD: p.cgroup.dir,
			Credential: &syscall.Credential{Uid: user.uid, Gid: user.gid, Groups: user.groups},
		},
	}
	if p.isMain = cmd.Main; p.isMain {
		p.child, err = in.replaceInit(program, cmd.Args, attr, p.cgroup)
	} else {
		p.child, err = startChild(program, cmd.Args, attr)
	}
	if _, ofKernel := errors.AsType[unix.Errno](err); ofKernel {
		return explainStart(cmd.Args[0], dir, err)
	}
	return err
}

// findProgram searches path as a shell does. A file that is there but not executable gives EACCES.
func findProgram(name, path, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	failure := unix.ENOENT
	for folder := range strings.SplitSeq(path, ":") {
		if !strings.HasPrefix(folder, "/") {
			folder = dir + "/" + folder
		}
		var stat unix.Stat_t
		candidate := folder + "/" + name
		if unix.Stat(candidate, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
			continue
		}
		if stat.Mode&0o111 != 0 {
			return candidate, nil
		}
		failure = unix.EACCES
	}
	return "", failure
}

// explainStart tells apart the steps of a spawn, of which the kernel reports only the errno.
func explainStart(name, dir string, err error) error {
	if info, statErr := os.Stat(dir); statErr != nil || !info.IsDir() {
		return fault.New(fault.Invalid, "the working directory %s is not a folder in the container", dir)
	}
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.ENOMEM):
		return fault.New(fault.Exhausted, "cannot start %s: the guest is out of memory or processes (%w)", name, err)
	case errors.Is(err, unix.ENOENT) && !strings.Contains(name, "/"):
		return &startError{exitNotFound, name + ": command not found"}
	case errors.Is(err, unix.ENOENT):
		return &startError{exitNotFound, fmt.Sprintf("%s: %v", name, err)}
	}
	return &startError{exitCannotRun, fmt.Sprintf("%s: %v", name, err)}
}

// run sends the command's output until its first process has ended. The caller must then call release.
func (p *process) run(to sink) agentproto.Exit {
	p.streams.forward(to)
	exit := agentproto.Exit{ExitCode: p.child.wait(), Duration: time.Since(p.started)}
	if p.timer != nil {
		p.timer.Stop()
	}
	p.mu.Lock()
	timedOut, killed, cgroup := p.timedOut, p.killed, p.cgroup
	p.mu.Unlock()
	if timedOut && exit.ExitCode == 128+int(unix.SIGKILL) {
		exit.ExitCode, exit.TimedOut = exitTimedOut, true
	}
	if killed {
		cgroup.awaitEmpty(time.Second) // so that the next command does not meet the dying
	}
	p.streams.finish()
	return exit
}

// signal reaches every process that the command started.
func (p *process) signal(sig unix.Signal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cgroup != nil {
		p.killed = p.killed || sig == unix.SIGKILL
		if p.isMain {
			p.child.endIfUnprepared(sig)
		}
		signalCgroup(p.cgroup.path, sig)
	}
}

func (p *process) expire() {
	p.mu.Lock()
	p.timedOut = true
	p.mu.Unlock()
	p.signal(unix.SIGKILL)
}

func (p *process) release() {
	p.mu.Lock()
	cgroup, killed := p.cgroup, p.killed
	p.cgroup = nil
	p.mu.Unlock()
	p.pool.give(cgroup, killed)
}
