// Package diskroom keeps bulk writes from taking the last of a file system. Its one lock is a leaf.
package diskroom

import (
	"fmt"
	"io"
	"runtime"
	"sync"
	"syscall"
)

// FillsHoles says that a write to a sparse file may take far more room than it has bytes, as on APFS.
const FillsHoles = runtime.GOOS == "darwin"

// maxCredit is how much may be written between two looks at the file system.
const maxCredit = 4 << 20

// A Guard rations the file system that holds Dir. A nil one allows everything.
type Guard struct {
	Dir  string
	Keep int64 // the bytes to leave free

	mu     sync.Mutex
	credit int64
}

// Take fails with ENOSPC unless size more bytes leave enough free. What cannot be measured is not rationed.
func (g *Guard) Take(size int64) error {
	if g == nil {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if size <= g.credit && !FillsHoles {
		g.credit -= size
		return nil
	}
	var stat syscall.Statfs_t
	if syscall.Statfs(g.Dir, &stat) != nil || stat.Blocks == 0 {
		return nil
	}
	spare := int64(stat.Bavail*uint64(stat.Bsize)) - g.Keep - size
	if g.credit = min(max(spare/2, 0), maxCredit); spare < 0 {
		return fmt.Errorf("%w under %s, beyond the %d MiB that kosa8 keeps for its records",
			syscall.ENOSPC, g.Dir, g.Keep>>20)
	}
	return nil
}

// Writer takes room for all that is written to w.
func (g *Guard) Writer(w io.Writer) io.Writer { return writer{g, w} }

type writer struct {
	guard *Guard
	to    io.Writer
}

func (w writer) Write(p []byte) (int, error) {
	if err := w.guard.Take(int64(len(p))); err != nil {
		return 0, err
	}
	return w.to.Write(p)
}
