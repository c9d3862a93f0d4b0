package wire

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// SocketName is the daemon's socket, in its home.
const SocketName = "daemon.sock"

// maxSocketPath fits the address structures of both Linux and macOS.
const maxSocketPath = 100

// DialSocket connects to a Unix socket, whose absolute path may have any length.
func DialSocket(ctx context.Context, path string) (net.Conn, error) {
	return viaShortPath(path, func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) })
}

// ListenSocket makes a Unix socket, whose absolute path may have any length. Closing it leaves the file.
func ListenSocket(path string) (net.Listener, error) {
	return viaShortPath(path, func(path string) (net.Listener, error) {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		if err != nil {
			return nil, err
		}
		listener.SetUnlinkOnClose(false)
		return listener, nil
	})
}

// viaShortPath reaches a long path through a link to its folder. It uses /tmp, since TMPDIR may be long too.
func viaShortPath[T any](path string, use func(string) (T, error)) (zero T, _ error) {
	if len(path) <= maxSocketPath {
		return use(path)
	}
	scratch, err := os.MkdirTemp("/tmp", "kosa8-")
	if err != nil {
		return zero, err
	}
	defer os.Remove(scratch)
	link := filepath.Join(scratch, "home")
	if err := os.Symlink(filepath.Dir(path), link); err != nil {
		return zero, err
	}
	defer os.Remove(link)
	return use(filepath.Join(link, filepath.Base(path)))
}

// TryLock locks a file, making it if need be. It returns a nil function if someone else holds the lock.
func TryLock(path string) (unlock func(), _ error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		file.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, nil
		}
		return nil, &os.PathError{Op: "lock", Path: path, Err: err}
	}
	return func() {
		// A child that has yet to call exec shares the descriptor, so closing it is not enough.
		_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
		file.Close()
	}, nil
}

// IsLoopback reports whether a host, with or without a port, can only mean this machine. It looks up no name.
func IsLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil && address.IsLoopback() || strings.EqualFold(host, "localhost")
}
