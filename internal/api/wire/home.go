package wire

import (
	"context"
	"net"
	"os"
	"path/filepath"
)

// SocketName is the daemon's socket, in its home.
const SocketName = "daemon.sock"

// maxSocketPath fits the address structures of both Linux and macOS.
const maxSocketPath = 100

// DialSocket connects to a Unix socket, whose absolute path may have any length.
func DialSocket(ctx context.Context, path string) (net.Conn, error) {
	return viaShortPath(path, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	})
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
