package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	mainPackage = "github.com/kosa8-vmm/kosa8/cmd/kosa8"

	startLockName = "start.lock"
	// stderrName gets what the daemon's own log cannot: why it did not start, or a crash.
	stderrName = "daemon.err"
	maxStderr  = 1 << 20
	stderrTail = 2 << 10

	startTimeout   = time.Minute
	removalTimeout = 15 * time.Second
	startInterval  = 5 * time.Millisecond
)

// start returns once the local daemon answers, and says whether this call launched it. Of clients that race, one
// launches it and the rest wait.
func (c *Client) start(ctx context.Context, args []string) (launched bool, _ error) {
	home := c.target.home
	if err := os.MkdirAll(home, 0o700); err != nil {
		return false, fault.New(fault.Unavailable, "cannot use %s as KOSA8_HOME: %w", home, err)
	}
	var lock *lockfile.Lock
	var daemon *launch
	var exited <-chan error
	var exit error
	for deadline := time.Now().Add(startTimeout); time.Now().Before(deadline); {
		// Each of the steps below follows a look at the socket, since someone else may have started a daemon.
		conn, err := c.target.dial(ctx)
		switch {
		case err == nil:
			conn.Close()
			return daemon != nil && exit == nil, nil
		case !errors.Is(err, errNotRunning):
			return false, err
		case exit != nil:
			return false, fault.New(fault.Unavailable, "the daemon did not start (%v)%s", exit, daemon.stderrSuffix())
		case lock == nil:
			if lock, err = lockfile.TryAcquire(filepath.Join(home, startLockName)); err == nil {
				defer lock.Close()
				continue
			} else if !errors.Is(err, lockfile.ErrLocked) {
				return false, fault.New(fault.Unavailable, "cannot use %s as KOSA8_HOME: %w", home, err)
			}
		case daemon == nil:
			if daemon, err = c.launch(args); err != nil {
				return false, fault.New(fault.Unavailable, "cannot start the daemon: %w", err)
			}
			exited = daemon.exited
		}
		select {
		case <-ctx.Done():
			return false, ctx.Err()
		case exit = <-exited:
		case <-time.After(startInterval):
		}
	}
	return false, fault.New(fault.Unavailable, "the daemon of %s did not answer within %s%s",
		home, startTimeout, daemon.stderrSuffix())
}

// A launch is a daemon's process.
type launch struct {
	exited chan error // gets one error, never nil
	stderr string
	from   int64 // where this process's part of that file begins
}

func (c *Client) launch(args []string) (*launch, error) {
	binary, err := c.binary()
	if err != nil {
		return nil, err
	}
	l := &launch{exited: make(chan error, 1), stderr: filepath.Join(c.target.home, stderrName)}
	stderr, err := os.OpenFile(l.stderr, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer stderr.Close()
	if l.from, _ = stderr.Seek(0, io.SeekEnd); l.from > maxStderr && stderr.Truncate(0) == nil {
		l.from = 0
	}

	cmd := exec.Command(binary, append([]string{"daemon", "run"}, args...)...)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = stderr, stderr, local.CloseInherited()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Env = append(os.Environ(), "KOSA8_HOME="+c.target.home)
	if bundle := os.Getenv("KOSA8_BUNDLE"); bundle != "" {
		if bundle, err = filepath.Abs(bundle); err != nil {
			return nil, err
		}
		cmd.Env = append(cmd.Env, "KOSA8_BUNDLE="+bundle)
	}
	// The daemon should keep no folder busy, but flags may name files relative to this one.
	if len(args) == 0 {
		cmd.Dir = "/"
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() { l.exited <- cmp.Or(cmd.Wait(), errors.New("exit status 0")) }()
	return l, nil
}

func (c *Client) binary() (string, error) {
	name := cmp.Or(c.options.Binary, os.Getenv("KOSA8_BIN"))
	if info, ok := debug.ReadBuildInfo(); name == "" && ok && info.Path == mainPackage {
		return os.Executable()
	}
	path, err := exec.LookPath(cmp.Or(name, "kosa8"))
	if err != nil {
		return "", fault.New(fault.Unavailable, "%w; install kosa8, or set KOSA8_BIN to the program", err)
	}
	return filepath.Abs(path)
}

// stderrSuffix returns the end of what the daemon printed, as the end of a sentence. It accepts nil.
func (l *launch) stderrSuffix() string {
	if l == nil {
		return ""
	}
	tail := termtext.NewTail(stderrTail)
	if file, err := os.Open(l.stderr); err == nil {
		defer file.Close()
		_, _ = io.Copy(tail, io.NewSectionReader(file, l.from, maxStderr))
	}
	if text := strings.TrimSpace(tail.String()); text != "" {
		return "; " + l.stderr + " ends with:\n" + termtext.Block(text)
	}
	return ", and printed nothing"
}

// awaitRemoval waits for a stopped daemon's socket to go. A daemon removes its own before it answers, but
// kosa8-lab, which forwards the socket, does so a little later.
func awaitRemoval(ctx context.Context, path string, socket os.FileInfo) {
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	for ctx.Err() == nil {
		now, err := os.Lstat(path)
		if err != nil || !os.SameFile(now, socket) || !now.ModTime().Equal(socket.ModTime()) {
			return
		}
		time.Sleep(startInterval)
	}
}
