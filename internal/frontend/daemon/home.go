package daemon

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/labstatus"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
)

const (
	lockName = "daemon.lock"
	// claimTimeout is how long another daemon may hold the lock without answering.
	claimTimeout  = 45 * time.Second
	claimInterval = 20 * time.Millisecond
	watchInterval = time.Second
)

// A home is a folder that this process alone serves.
type home struct {
	dir     string
	socket  fs.FileInfo // nil until it is made
	release func()      // removes the socket, and unlocks; it may be called again
}

// claim locks a home. A holder that does not answer is starting or stopping, so it waits to learn which.
func claim(ctx context.Context, dir string) (_ *home, err error) {
	h := new(home)
	if h.dir, err = makeHome(dir); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(claimTimeout); time.Now().Before(deadline); {
		// What answers need not hold the lock: kosa8-lab forwards the socket to a daemon elsewhere.
		if conn, err := wire.DialSocket(ctx, h.socketPath()); err == nil {
			conn.Close()
			return nil, fault.New(fault.Exists,
				"a daemon serves %s already; stop it first with `kosa8 daemon stop`", h.dir)
		}
		if err := labstatus.Check(ctx, h.dir); err != nil {
			return nil, err
		}
		lock, err := lockfile.TryAcquire(filepath.Join(h.dir, lockName))
		if err != nil && !errors.Is(err, lockfile.ErrLocked) {
			return nil, fault.New(fault.Unavailable, "cannot use %s as KOSA8_HOME: %w", h.dir, err)
		}
		if err == nil {
			h.release = sync.OnceFunc(func() {
				if h.ownsSocket() {
					os.Remove(h.socketPath())
				}
				lock.Close()
			})
			return h, nil
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(claimInterval):
		}
	}
	return nil, fault.New(fault.WrongState, "another daemon has locked %s but does not answer; %s there gives its pid",
		h.dir, logName)
}

func (h *home) socketPath() string { return filepath.Join(h.dir, wire.SocketName) }

// listen replaces any socket that a dead daemon left.
func (h *home) listen() (net.Listener, error) {
	path := h.socketPath()
	if old, err := os.Lstat(path); err == nil && old.Mode()&(fs.ModeSocket|fs.ModeSymlink) == 0 {
		return nil, fault.New(fault.WrongState, "%s is not a socket; move it away", path)
	}
	os.Remove(path)
	listener, err := wire.ListenSocket(path)
	if err != nil {
		return nil, fault.New(fault.Unavailable, "KOSA8_HOME must be a folder that can hold a socket: %w", err)
	}
	// Another user who connects before this is refused by the check of each peer.
	if err = os.Chmod(path, 0o600); err == nil {
		h.socket, err = os.Lstat(path)
	}
	if err != nil {
		listener.Close()
		return nil, fault.New(fault.Unavailable, "%w", err)
	}
	return listener, nil
}

func (h *home) ownsSocket() bool {
	now, err := os.Lstat(h.socketPath())
	return err == nil && h.socket != nil && os.SameFile(now, h.socket)
}

// lost is closed if the socket is removed or replaced, after which no command could reach or stop the daemon.
func (h *home) lost(ctx context.Context) <-chan struct{} {
	lost := make(chan struct{})
	go func() {
		for h.ownsSocket() {
			select {
			case <-ctx.Done():
				return
			case <-time.After(watchInterval):
			}
		}
		close(lost)
	}()
	return lost
}

func makeHome(dir string) (string, error) {
	dir, err := local.Home(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", fault.New(fault.Unavailable, "cannot use %s as KOSA8_HOME: %w", dir, err)
	}
	return dir, nil
}
