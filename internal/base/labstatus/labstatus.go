// Package labstatus tells commands outside a lab that it died, and why.
//
// A lab writes its note as soon as it is up, since it may die without warning. It keeps the note locked while it
// lives, and removes it when it ends cleanly.
package labstatus

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// endTimeout bounds the time from a lab's last answer to its note of the cause.
const endTimeout = 15 * time.Second

func notePath(home string) string { return filepath.Join(home, "lab", "failure") }

// Up records that this process serves home from a lab. The cause given to end is nil for a clean one.
func Up(home string) (end func(cause error) error, _ error) {
	note, err := os.OpenFile(notePath(home), os.O_WRONLY|os.O_CREATE|os.O_APPEND|os.O_SYNC, 0o600)
	if err != nil {
		return nil, err
	}
	write := func(cause string) error {
		err := note.Truncate(0)
		if err == nil {
			_, err = note.WriteString(cause + "\n")
		}
		return err
	}
	err = errors.Join(lockfile.LockFile(note), write("kosa8-lab was killed, or this machine restarted"))
	if err != nil {
		return nil, errors.Join(err, note.Close())
	}
	return func(cause error) error {
		defer note.Close()
		if cause == nil {
			return Clear(home)
		}
		return write(cause.Error())
	}, nil
}

// Clear forgets that the home's lab died.
func Clear(home string) error { return os.RemoveAll(notePath(home)) }

// Check is for a caller that has found no daemon at home. It returns an error if that is because a lab died.
func Check(ctx context.Context, home string) error {
	note, err := os.Open(notePath(home))
	if err != nil {
		return nil // no lab was up; a home that cannot be used is for its user to report
	}
	defer note.Close()
	for timeout := time.After(endTimeout); lockfile.TryLockFile(note) != nil; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-timeout:
			return fault.New(fault.Unavailable, "the lab of %s does not answer; `kosa8-lab down --force` ends it", home)
		case <-time.After(10 * time.Millisecond):
		}
	}
	text, err := os.ReadFile(note.Name())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	cause, more, _ := strings.Cut(strings.TrimSpace(string(text)), "\n")
	if more != "" {
		cause += " (" + note.Name() + " has more)"
	}
	return fault.New(fault.Unavailable, "the lab died: %s. Its sandboxes are on its disk: `kosa8-lab up` opens them "+
		"again, and `kosa8-lab down` lets kosa8 run outside the lab", termtext.Line(cause))
}
