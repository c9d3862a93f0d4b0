package space

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
)

// Locate implements Owner.
func (s *Space) Locate() (Host, uint64) { return s, MemoryAddress }

// Gather fills data from extents of the memory, in order. It unshares the pages that it reads.
func (s *Space) Gather(data []byte, from []extent.Extent) error {
	return s.transfer(unix.ProcessVMReadv, data, from)
}

// Scatter stores data in extents of the memory. Each is complete before the next is begun.
func (s *Space) Scatter(data []byte, to []extent.Extent) error {
	return s.transfer(unix.ProcessVMWritev, data, to)
}

// remoteRanges joins neighbours, since the kernel pins pages anew for every range.
func remoteRanges(extents []extent.Extent) []unix.RemoteIovec {
	ranges := make([]unix.RemoteIovec, 0, len(extents))
	for _, e := range extents {
		base := uintptr(MemoryAddress + e.Offset)
		if last := len(ranges) - 1; last >= 0 && ranges[last].Base+uintptr(ranges[last].Len) == base {
			ranges[last].Len += int(e.Length)
		} else {
			ranges = append(ranges, unix.RemoteIovec{Base: base, Len: int(e.Length)})
		}
	}
	return ranges
}

type transferCall func(pid int, local []unix.Iovec, remote []unix.RemoteIovec, flags uint) (int, error)

func (s *Space) transfer(call transferCall, data []byte, extents []extent.Extent) error {
	const maxRanges = 1024 // IOV_MAX
	return s.whileOpen(func() error {
		for ranges := remoteRanges(extents); len(ranges) > 0 && len(data) > 0; {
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

// ScanPages reads a process's pagemap file, and visits each page in use among size bytes at address.
func ScanPages(pagemap *os.File, address, size int64, visit func(offset int64, ofFile bool)) error {
	const presentOrSwapped, ofFile = 3 << 62, 1 << 61 // Documentation/admin-guide/mm/pagemap.rst
	page, buffer := int64(os.Getpagesize()), make([]byte, 64<<10)
	for offset := int64(0); offset < size; {
		entries := buffer[:min(int64(len(buffer)), (size-offset)/page*8)]
		if _, err := pagemap.ReadAt(entries, (address+offset)/page*8); err != nil {
			return err
		}
		for ; len(entries) > 0; entries, offset = entries[8:], offset+page {
			if entry := le.Uint64(entries); entry&presentOrSwapped != 0 {
				visit(offset, entry&ofFile != 0)
			}
		}
	}
	return nil
}

// SetOOMScore gives a helper the oom_score_adj of its owner, a name under /proc, or one far higher if it is expendable.
func SetOOMScore(helper *os.File, owner string, expendable bool) error {
	var score int
	text, err := os.ReadFile("/proc/" + owner + "/oom_score_adj")
	if err == nil {
		_, err = fmt.Sscan(string(text), &score)
	}
	if err != nil {
		return err
	}
	if expendable {
		score = min(score+800, 1000)
	}
	_, err = fmt.Fprint(helper, score)
	return err
}
