package cow

import "golang.org/x/sys/unix"

func (f osFile) sync() error { return f.call("sync", unix.Fdatasync) }

func (f osFile) punch(e Extent) error {
	return f.call("punch", func(fd int) error {
		return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.Offset, e.Length)
	})
}
