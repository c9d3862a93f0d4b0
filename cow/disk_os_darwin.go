package cow

import (
	"errors"

	"golang.org/x/sys/unix"
)

// sync uses F_FULLFSYNC, by way of package os.
func (f osFile) sync() error { return f.Sync() }

func (f osFile) punch(e Extent) error {
	// struct fpunchhole (sys/fcntl.h) has the layout of the start of struct fstore.
	err := f.call("punch", func(fd int) error {
		return unix.FcntlFstore(uintptr(fd), unix.F_PUNCHHOLE, &unix.Fstore_t{Offset: e.Offset, Length: e.Length})
	})
	if errors.Is(err, unix.ENOTTY) || errors.Is(err, unix.EINVAL) {
		return errors.ErrUnsupported // no holes, or none as small as a cluster
	}
	return err
}
