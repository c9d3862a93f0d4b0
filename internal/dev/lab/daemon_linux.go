package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/labstatus"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
)

const (
	socketName = "daemon.sock"
	innerHome  = diskDir + "/kosa8"
	diskSize   = 128 << 30 // sparse
)

// Home is kosa8's state folder, outside the lab. The lab keeps its own files in lab/ there.
type Home string

func (h Home) file(name string) string { return filepath.Join(string(h), "lab", name) }

// Socket returns the path at which clients reach the daemon.
func (h Home) Socket() string { return filepath.Join(string(h), socketName) }

// CreateLog returns an empty log for a lab that is about to be served.
func (h Home) CreateLog() (*os.File, error) {
	if err := os.MkdirAll(h.file(""), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(h.file("log"), os.O_RDWR|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
}

// Server returns the id of the process that serves this home's lab, or 0. That process itself must not ask.
func (h Home) Server() (pid int, err error) {
	f, err := os.Open(h.file("lock"))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	defer f.Close()
	// Unlike a pid file, a record lock names its holder and is never stale.
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(f.Fd(), unix.F_GETLK, &lock); err != nil || lock.Type == unix.F_UNLCK {
		return 0, os.NewSyscallError("fcntl", err)
	}
	if lock.Pid <= 0 {
		return 0, fault.New(fault.Forbidden, "the lab of %s runs in another PID namespace", h)
	}
	return int(lock.Pid), nil
}

// Serve runs `kosa8 daemon run` in a lab until it ends, and returns its status as Run does. c.Args are added to that
// command. ready is called once the daemon answers at h.Socket.
func (h Home) Serve(ctx context.Context, o Options, c Command, ready func()) (int, error) {
	if err := o.check(); err != nil {
		return 0, err
	}
	program, err := findKosa8()
	if err != nil {
		return 0, err
	}
	// The daemon's home in the lab is not the one that `kosa8 setup` fills.
	guest, err := bundle.FindFor(program, string(h))
	if err != nil {
		return 0, err
	}
	h.stopIdleDaemon(ctx, program)
	lock, err := h.claim()
	if err != nil {
		return 0, err
	}
	defer lock.Close()
	if o.disk, err = h.openDisk(); err != nil {
		return 0, fmt.Errorf("the lab's disk: %w", err)
	}
	defer o.disk.Close()

	c.Args = append([]string{program, "daemon", "run"}, c.Args...)
	c.Env = append(c.Env, "KOSA8_HOME="+innerHome, "KOSA8_BUNDLE="+guest.Dir)
	c.dir, c.await = "/", filepath.Join(innerHome, socketName)
	o.Forwards = append(o.Forwards, Forward{Inward: true, Network: "unix", Listen: h.Socket(), Dial: c.await})
	return h.runDaemon(ctx, o, c, ready)
}

// runDaemon leaves word for later commands if a lab that was up does not end cleanly.
func (h Home) runDaemon(ctx context.Context, o Options, c Command, ready func()) (int, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	printed := newConsole(c.Stderr)
	var end func(cause error) error
	c.Stderr, c.ready = printed, func() {
		var err error
		if end, err = labstatus.Up(string(h)); err != nil {
			cancel(err)
			return
		}
		ready()
	}
	status, err := Run(ctx, o, c)
	switch {
	case end == nil:
		return status, cmp.Or(context.Cause(ctx), err)
	case err == nil && status == 128+int(unix.SIGKILL):
		return status, end(errors.New("its daemon was killed, as happens when the lab's --memory runs out"))
	case err == nil && status != 0:
		return status, end(fmt.Errorf("its daemon ended with status %d\n%s", status, printed))
	}
	return status, errors.Join(err, end(err))
}

// stopIdleDaemon clears away the daemon that a user's first command started, only to learn that KVM is unusable.
// One that holds a sandbox or listens on TCP is left alone, and whatever is left, claim names.
func (h Home) stopIdleDaemon(ctx context.Context, program string) {
	if !accepts(h.Socket()) {
		return
	}
	daemon := func(verb string) ([]byte, error) {
		cmd := exec.CommandContext(ctx, program, "--json", "daemon", verb)
		cmd.Env = append(os.Environ(), "KOSA8_HOME="+string(h), "KOSA8_HOST=")
		return cmd.Output()
	}
	var status struct {
		Running, Lab bool
		Sandboxes    int
		Listen       string
	}
	text, err := daemon("status")
	if err == nil && json.Unmarshal(text, &status) == nil &&
		status.Running && !status.Lab && status.Sandboxes == 0 && status.Listen == "" {
		_, _ = daemon("stop")
	}
}

// claim makes this process the server of the home's lab, and clears the way for its socket.
func (h Home) claim() (*os.File, error) {
	if limit := len(unix.RawSockaddrUnix{}.Path); len(h.Socket()) >= limit {
		return nil, fault.New(fault.Invalid, "%s is too long for a socket: choose a shorter KOSA8_HOME", h.Socket())
	}
	if err := os.MkdirAll(h.file(""), 0o700); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(h.file("lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.FcntlFlock(lock.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		err = fault.New(fault.Exists, "a lab is already running for %s (%w)", h, err)
	} else if accepts(h.Socket()) {
		err = fault.New(fault.Exists, "a daemon outside the lab is serving %s: run `kosa8 daemon stop` first", h)
	} else if err = os.Remove(h.Socket()); err == nil || errors.Is(err, fs.ErrNotExist) {
		return lock, nil
	}
	lock.Close()
	return nil, err
}

// openDisk returns the disk that holds the daemon's state, with a lock that QEMU inherits.
func (h Home) openDisk() (*os.File, error) {
	path := h.file("state.ext4")
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := formatDisk(path); err != nil {
			return nil, err
		}
	}
	disk, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	// This waits only for a QEMU that is dying because its server was killed.
	if err := lockfile.LockFile(disk); err != nil {
		disk.Close()
		return nil, err
	}
	return disk, nil
}

func formatDisk(path string) error {
	f, err := os.OpenFile(path+".new", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Truncate(diskSize), ext4.Format(f, diskSize), f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return os.Rename(f.Name(), path)
}

func findKosa8() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	for _, name := range []string{filepath.Join(filepath.Dir(self), "kosa8"), "kosa8"} {
		if program, err := exec.LookPath(name); err == nil {
			return filepath.EvalSymlinks(program)
		}
	}
	return "", fault.New(fault.Unavailable, "kosa8 is neither beside %s nor on PATH", self)
}

// Down ends the home's lab, and returns once it is gone. The daemon saves its sandboxes first, unless force is set.
// A lab that had died is forgotten.
func (h Home) Down(ctx context.Context, force bool) (wasUp bool, err error) {
	pid, err := h.Server()
	switch {
	case err != nil:
		return false, err
	case pid == 0:
		return false, labstatus.Clear(string(h))
	case force:
		return true, cmp.Or(h.signal(ctx, pid, unix.SIGKILL), labstatus.Clear(string(h)))
	}
	return true, cmp.Or(h.signal(ctx, pid, unix.SIGTERM), labstatus.Check(ctx, string(h)))
}

// signal returns once the server has ended.
func (h Home) signal(ctx context.Context, pid int, signal unix.Signal) error {
	if err := unix.Kill(pid, signal); err != nil && !errors.Is(err, unix.ESRCH) {
		return os.NewSyscallError("kill", err)
	}
	for {
		if now, err := h.Server(); now != pid {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// LogTail returns the end of a log from CreateLog.
func LogTail(log *os.File) string {
	tail := newConsole(nil)
	_, _ = io.Copy(tail, io.NewSectionReader(log, 0, 1<<40)) // whatever could be read is all there is to show
	return tail.String()
}
