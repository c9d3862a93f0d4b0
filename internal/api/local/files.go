// Package local is the part of a call that stays in the caller's process, whether the sandbox is there too or in a
// daemon: the home, the pipes to the host's files, and the user's functions and logs. It holds no locks.
package local

import (
	"cmp"
	"context"
	"io"
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Home returns dir as an absolute path. If dir is empty, it returns $KOSA8_HOME, or else ~/.kosa8.
func Home(dir string) (string, error) {
	if dir = cmp.Or(dir, os.Getenv("KOSA8_HOME")); dir != "" {
		return filepath.Abs(dir)
	}
	user, err := os.UserHomeDir()
	if err != nil {
		return "", fault.New(fault.Unavailable, "set KOSA8_HOME to a folder for kosa8's state: %w", err)
	}
	return filepath.Join(user, ".kosa8"), nil
}

// A Producer writes a stream.
type Producer func(context.Context, io.Writer) error

// Pipe connects a producer to a consumer. If the consumer fails, the error is that of whichever failed first.
// If the consumer ends first, the producer's context does too.
func Pipe[T any](ctx context.Context, produce Producer, consume func(io.Reader) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	r, w := io.Pipe()
	produced := make(chan error, 1)
	go func() {
		finish := func(err error) {
			produced <- err
			w.CloseWithError(err)
		}
		defer fault.Recover(finish)
		finish(produce(ctx, w))
	}()
	result, err := consume(r)
	// What a producer that is still running says from here on only echoes the closed pipe.
	failedLater := err != nil && len(produced) > 0
	cancel()
	r.Close()
	if failure := <-produced; failedLater {
		err = cmp.Or(failure, err)
	}
	return result, err
}
