package filemem

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

const hostTracksPages = true

var mappingLimit = sync.OnceValue(func() int64 {
	text, _ := os.ReadFile("/proc/sys/vm/max_map_count") // a failure gives the kernel's default
	if limit, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 64); err == nil {
		return limit
	}
	return 65530
})

// Locate implements space.Owner, with a host that makes its calls in this process.
func (m *Memory) Locate() (space.Host, uint64) {
	v, err := m.View()
	if err != nil {
		return space.EndedLocal(err), 0
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := m.Err(); err != nil { // the view may have been closed meanwhile
		return space.EndedLocal(err), 0
	}
	host, ok := v.host.(*space.Local)
	if !ok {
		host = space.NewLocal(m.device, m.Fail)
		v.host = host
	}
	return host, v.Address()
}

// privatePages finds the pages that are not, or no longer, a file's.
func (v *View) privatePages() (Pages, error) {
	const presentOrSwapped, ofFile = 3 << 62, 1 << 61 // Documentation/admin-guide/mm/pagemap.rst
	file, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return nil, fmt.Errorf("find the changed memory: %w", err)
	}
	defer file.Close()
	private, hostPage := v.empty(), int64(os.Getpagesize())
	buffer := make([]byte, 64<<10)
	for offset := int64(0); offset < v.size; {
		entries := buffer[:min(int64(len(buffer)), (v.size-offset)/hostPage*8)]
		if _, err := file.ReadAt(entries, (int64(v.Address())+offset)/hostPage*8); err != nil {
			return nil, fmt.Errorf("find the changed memory: %w", err)
		}
		for ; len(entries) > 0; entries, offset = entries[8:], offset+hostPage {
			if entry := binary.LittleEndian.Uint64(entries); entry&presentOrSwapped != 0 && entry&ofFile == 0 {
				page := offset / v.pageSize
				private[page/64] |= 1 << (page % 64)
			}
		}
	}
	return private, nil
}

// The memory works without either piece of advice.
func advise(data []byte)          { _ = unix.Madvise(data, unix.MADV_DONTDUMP) }
func preferHugePages(data []byte) { _ = unix.Madvise(data, unix.MADV_HUGEPAGE) }

func isInRAM(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.TMPFS_MAGIC
}

func createNameless(dir string) (*os.File, error) {
	if file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600); err == nil {
		return file, nil
	}
	return openAndRemove(briefName(dir), os.O_CREATE|os.O_EXCL)
}

func cloneNameless(dir string, from *os.File) (*os.File, error) {
	file, err := createNameless(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlFileClone(int(file.Fd()), int(from.Fd())); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func fallocate(file *os.File, mode uint32, e Extent) error {
	for {
		if err := unix.Fallocate(int(file.Fd()), mode, e.Offset, e.Length); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func allocate(file *os.File, e Extent) error { return fallocate(file, 0, e) }

func punch(file *os.File, e Extent) error {
	return fallocate(file, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e)
}
