// Package wire is what the daemon and its Go client agree on: the routes, their JSON types, the framing of streams
// and the files in a home. docs/api.md describes the protocol. Its one lock, in Conn, is a leaf.
package wire

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
)

// API is the version in every path. It changes only if a program built for it would stop working.
const API = 1

const (
	// VersionHeader carries the daemon's release in every response.
	VersionHeader = "Kosa8-Version"
	// PhaseHeader asks to hear of a call's slow phases, and names one in an interim response.
	PhaseHeader = "Kosa8-Phase"
	// Protocol is what a stream's Upgrade header names.
	Protocol = "kosa8-stream"
)

// Limits, in bytes.
const (
	MaxRequest = 16 << 20  // a request's JSON, or any other frame from a client
	MaxResult  = 512 << 20 // a result's JSON, or any other frame from the daemon
	MaxValue   = 1 << 20   // what a callback returns
	MaxChunk   = 256 << 10 // one frame of input or output
	Window     = 1 << 20   // input that the daemon has yet to acknowledge
)

// MaxCopies is how many folders one create can copy in.
const MaxCopies = 64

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

// viaShortPath reaches a long path through a link to its folder: Linux's own, which a confined daemon can use, or
// one in /tmp, since TMPDIR may be long too.
func viaShortPath[T any](path string, use func(string) (T, error)) (zero T, _ error) {
	if len(path) <= maxSocketPath {
		return use(path)
	}
	if runtime.GOOS == "linux" {
		dir, err := os.Open(filepath.Dir(path))
		if err != nil {
			return zero, err
		}
		defer dir.Close()
		return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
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
