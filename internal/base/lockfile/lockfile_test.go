package lockfile

import (
	"errors"
	"io/fs"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

func TestCloseFreesALockWhoseDescriptorIsShared(t *testing.T) {
	for _, path := range []string{t.TempDir(), filepath.Join(t.TempDir(), "lock")} {
		first, err := TryAcquire(path)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := TryAcquire(path); !errors.Is(err, ErrLocked) {
			t.Fatalf("a second lock on %s: %v", path, err)
		}
		shared, err := syscall.Dup(int(first.file.Fd()))
		if err != nil {
			t.Fatal(err)
		}
		if err := first.Close(); err != nil {
			t.Fatal(err)
		}
		second, err := TryAcquire(path)
		if err != nil {
			t.Fatal(err)
		}
		if err := errors.Join(second.Close(), syscall.Close(shared)); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAcquireAdmitsOneAtATime(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	var holders atomic.Int32
	var group sync.WaitGroup
	for range 32 {
		group.Go(func() {
			lock, err := Acquire(path)
			if err != nil {
				t.Error(err)
				return
			}
			defer lock.Close()
			defer holders.Add(-1)
			if holders.Add(1) != 1 {
				t.Error("two hold the lock")
			}
			if _, err := TryAcquire(path); !errors.Is(err, ErrLocked) {
				t.Errorf("a second lock: %v", err)
			}
		})
	}
	group.Wait()
}

func TestAMissingFolderIsNotALockedOne(t *testing.T) {
	if _, err := TryAcquire(filepath.Join(t.TempDir(), "no", "lock")); !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
}
