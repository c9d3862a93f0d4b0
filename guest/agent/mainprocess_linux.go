package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// A container's main process is its PID 1: the init that built its file system executes the program in its own place.
// The agent sends a byte with the descriptors, then a Command. The init answers with an errno, or closes by its exec.

// orderSocket is the init's descriptor for that.
const orderSocket = 3

// replaceInit has the init become a command. It runs on the container's thread.
func (in *instance) replaceInit(program string, args []string, attr *syscall.ProcAttr, g *cgroup) (*child, error) {
	if in.orders == nil || !in.hasMain.CompareAndSwap(false, true) {
		return nil, fault.New(fault.WrongState, "container %s already has its process 1", in.spec.ID)
	}
	defer in.orders.Close()
	procs, err := unix.Openat(g.dir, "cgroup.procs", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(procs)
	if _, err := unix.Write(procs, strconv.AppendInt(nil, int64(in.init.pid), 10)); err != nil {
		return nil, err
	}
	user := attr.Sys.Credential
	order := agentproto.Command{
		Args: append([]string{program}, args...), Env: attr.Env, Dir: attr.Dir, Terminal: attr.Sys.Setctty,
		User: strings.Trim(fmt.Sprint(append([]uint32{user.Uid, user.Gid}, user.Groups...)), "[]"),
	}
	rights := unix.UnixRights(int(attr.Files[0]), int(attr.Files[1]), int(attr.Files[2]), in.gate.cgroupNamespace)
	err = control(in.orders, func(fd int) error { return unix.Sendmsg(fd, []byte{0}, rights, nil, unix.MSG_NOSIGNAL) })
	if err == nil {
		_, err = in.orders.Write(agentproto.Marshal(nil, &order))
	}
	if err != nil || control(in.orders, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }) != nil {
		return nil, errExited
	}
	var errno [1]byte
	if n, _ := in.orders.Read(errno[:]); n > 0 {
		return nil, unix.Errno(errno[0])
	}
	return in.init, nil
}

// awaitOrder runs in the init, and returns unless that becomes the main process.
func awaitOrder() {
	rights := make([]byte, unix.CmsgSpace(4*4))
	n, size, _, _, err := unix.Recvmsg(orderSocket, make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
	if err != nil || n == 0 {
		return
	}
	socket := os.NewFile(orderSocket, "orders")
	defer socket.Close()
	errno, ok := errors.AsType[unix.Errno](execute(socket, rights[:size]))
	if !ok {
		errno = unix.EINVAL
	}
	_, _ = socket.Write([]byte{byte(errno)}) // the agent never hangs up first
}

// execute undoes all that sets an init apart from a command, and returns only on failure.
func execute(socket *os.File, rights []byte) error {
	messages, err := unix.ParseSocketControlMessage(rights)
	if err != nil || len(messages) != 1 {
		return unix.EINVAL
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return err
	}
	var order agentproto.Command
	encoded, err := io.ReadAll(socket)
	if err := errors.Join(err, agentproto.Unmarshal(encoded, &order)); err != nil {
		return err
	}
	var ids []int
	for field := range strings.FieldsSeq(order.User) {
		id, _ := parseID(field) // the agent wrote it
		ids = append(ids, int(id))
	}
	runtime.LockOSThread()
	unix.CloseOnExec(orderSocket)
	unix.Umask(0o022)
	err = errors.Join(
		unix.Dup3(fds[0], 0, 0), unix.Dup3(fds[1], 1, 0), unix.Dup3(fds[2], 2, 0),
		unix.Setns(fds[3], unix.CLONE_NEWCGROUP), unix.Prctl(unix.PR_SET_TIMERSLACK, usualTimerSlack, 0, 0, 0),
		writeValue("/proc/self/oom_score_adj", "0"),
	)
	if err == nil && order.Terminal {
		err = unix.IoctlSetInt(0, unix.TIOCSCTTY, 0)
	}
	if err == nil {
		err = errors.Join(syscall.Setgroups(ids[2:]), syscall.Setgid(ids[1]), syscall.Setuid(ids[0]))
	}
	if err := errors.Join(err, unix.Chdir(order.Dir)); err != nil {
		return err
	}
	for sig := range unix.Signal(lastSignal) {
		_ = restoreSignal(sig + 1) // SIGKILL and SIGSTOP refuse
	}
	return syscall.Exec(order.Args[0], order.Args[1:], order.Env)
}

// sparing are the signals that by default do not end a process.
var sparing = []unix.Signal{
	unix.SIGCHLD, unix.SIGCONT, unix.SIGSTOP, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGURG, unix.SIGWINCH,
}

// endIfUnprepared ends a PID 1 that sig would have ended as any other process. The kernel drops such a signal, which
// under Docker is why stopping `sleep` takes ten seconds.
func (c *child) endIfUnprepared(sig unix.Signal) {
	dir := "/proc/" + strconv.Itoa(c.pid)
	// While a process waits for signals, they do not show as blocked.
	waits := func() bool {
		call, _ := os.ReadFile(dir + "/syscall")
		return strings.HasPrefix(string(call), strconv.Itoa(unix.SYS_RT_SIGTIMEDWAIT)+" ")
	}
	if slices.Contains(sparing, sig) || sig < 1 || sig > lastSignal || waits() {
		return
	}
	status, err := os.ReadFile(dir + "/status")
	for line := range strings.Lines(string(status)) {
		if name, value, _ := strings.Cut(line, ":"); name == "SigBlk" || name == "SigIgn" || name == "SigCgt" {
			if mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64); mask>>(sig-1)&1 != 0 {
				return
			}
		}
	}
	if err == nil && !waits() {
		c.killedFor.CompareAndSwap(0, int32(sig))
		c.signal(unix.SIGKILL)
	}
}

// signal reaches the main process, or all processes in a container that has none.
func (in *instance) signal(sig unix.Signal) {
	if in.hasMain.Load() {
		in.init.endIfUnprepared(sig)
		in.init.signal(sig)
	} else {
		signalCgroup(in.cgroups.path, sig)
	}
}

const (
	firstRealTimeSignal = 34 // as the C libraries count
	lastSignal          = 64
)

// stopSignal reads an image's StopSignal: a number, or a name with or without SIG. Anything else means SIGTERM.
func stopSignal(name string) unix.Signal {
	name = strings.TrimPrefix(strings.ToUpper(name), "SIG")
	if sig := unix.SignalNum("SIG" + name); sig != 0 {
		return sig
	}
	base := 0
	if offset, ok := strings.CutPrefix(name, "RTMIN"); ok {
		base, name = firstRealTimeSignal, offset
	} else if offset, ok := strings.CutPrefix(name, "RTMAX"); ok {
		base, name = lastSignal, offset
	}
	if number, _ := strconv.Atoi(name); base+number >= 1 && base+number <= lastSignal {
		return unix.Signal(base + number)
	}
	return unix.SIGTERM
}
