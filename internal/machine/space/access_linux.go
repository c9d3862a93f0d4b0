package space

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Read fills data from ranges of the space, in order. It unshares the pages that it reads.
func (s *Space) Read(data []byte, from []unix.RemoteIovec) error {
	return s.transfer(unix.ProcessVMReadv, data, from)
}

// Write stores data in ranges of the space. Each range is complete before the next is begun.
func (s *Space) Write(data []byte, to []unix.RemoteIovec) error {
	return s.transfer(unix.ProcessVMWritev, data, to)
}

type transferCall func(pid int, local []unix.Iovec, remote []unix.RemoteIovec, flags uint) (int, error)

func (s *Space) transfer(call transferCall, data []byte, ranges []unix.RemoteIovec) error {
	const maxRanges = 1024 // IOV_MAX
	return s.whileOpen(func() error {
		for len(ranges) > 0 && len(data) > 0 {
			group := ranges[:min(len(ranges), maxRanges)]
			ranges = ranges[len(group):]
			size := 0
			for _, r := range group {
				size += r.Len
			}
			size = min(size, len(data))
			local := []unix.Iovec{{Base: &data[0]}}
			local[0].SetLen(size)
			moved, err := call(s.pid, local, group, 0)
			if err == nil && moved != size {
				err = unix.ENOMEM // the ranges are mapped, so only a failed page fault stops short
			}
			if err != nil {
				return fmt.Errorf("access the machine's memory: %w", err)
			}
			data = data[size:]
		}
		return nil
	})
}

// OpenProc opens one of the process's files under /proc.
func (s *Space) OpenProc(name string, flag int) (file *os.File, err error) {
	err = s.whileOpen(func() error {
		file, err = os.OpenFile(fmt.Sprintf("/proc/%d/%s", s.pid, name), flag, 0)
		return err
	})
	return file, err
}
