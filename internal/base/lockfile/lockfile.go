// Package lockfile takes exclusive advisory locks, with flock(2). They keep out other goroutines as well as other
// processes, and end with the process that holds them.
package lockfile

import (
	"errors"
	"os"
	"syscall"
)

// ErrLocked means that someone else holds the lock.
var ErrLocked = syscall.EWOULDBLOCK

// A Lock is held until Close.
type Lock struct{ file *os.File }

// Acquire waits for the lock on a folder or a file. It makes the file if need be.
func Acquire(path string) (*Lock, error) { return acquire(path, LockFile) }

// TryAcquire is Acquire, but returns ErrLocked instead of waiting.
func TryAcquire(path string) (*Lock, error) { return acquire(path, TryLockFile) }

func acquire(path string, lock func(*os.File) error) (*Lock, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if errors.Is(err, syscall.EISDIR) {
		file, err = os.Open(path)
	}
	if err != nil {
		return nil, err
	}
	if err := lock(file); err != nil {
		file.Close()
		return nil, err
	}
	return &Lock{file}, nil
}

// Close ends the lock. Closing the file alone would not be enough: a cloned process, or a child that has yet to call
// exec, shares its descriptor.
func (l *Lock) Close() error { return errors.Join(flock(l.file, syscall.LOCK_UN), l.file.Close()) }

// LockFile waits for the lock on an open file. It lasts until every process that shares the file has closed it.
func LockFile(file *os.File) error { return flock(file, syscall.LOCK_EX) }

// TryLockFile is LockFile, but returns ErrLocked instead of waiting.
func TryLockFile(file *os.File) error { return flock(file, syscall.LOCK_EX|syscall.LOCK_NB) }

func flock(file *os.File, how int) error {
	for {
		if err := syscall.Flock(int(file.Fd()), how); err == nil {
			return nil
		} else if !errors.Is(err, syscall.EINTR) {
			return &os.PathError{Op: "lock", Path: file.Name(), Err: err}
		}
	}
}
