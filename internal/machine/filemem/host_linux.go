package filemem

import (
	"bytes"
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
	private := v.empty()
	file, err := os.Open("/proc/self/pagemap")
	if err == nil {
		defer file.Close()
		err = space.ScanPages(file, int64(v.Address()), v.size, func(offset int64, ofFile bool) {
			if page := offset / v.pageSize; !ofFile {
				private[page/64] |= 1 << (page % 64)
			}
		})
	}
	if err != nil {
		return nil, fmt.Errorf("find the changed memory: %w", err)
	}
	return private, nil
}

// The memory works without either piece of advice.
func advise(data []byte)          { _ = unix.Madvise(data, unix.MADV_DONTDUMP) }
func preferHugePages(data []byte) { _ = unix.Madvise(data, space.HugePageAdvice(space.HugePageSize())) }

// dropPrivate only saves memory, so it too may fail.
func dropPrivate(data []byte) { _ = unix.Madvise(data, unix.MADV_DONTNEED) }

func isInRAM(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.TMPFS_MAGIC
}

func createNameless(dir string) (*os.File, error) {
	if file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600); err == nil {
		return file, nil
	}
	return openAndRemove(tempName(dir), os.O_CREATE|os.O_EXCL)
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
