package cow

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// spaceMemory is private anonymous memory in a helper process.
type spaceMemory struct {
	*space.Space
	size int64
}

func newSpaceMemory(config MemoryConfig) (memoryBacking, error) {
	s, err := space.Start(config.Device)
	if err != nil {
		return nil, err
	}
	address, size := space.Int(space.MemoryAddress), space.Int(config.Size)
	var b space.Batch
	const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_FIXED_NOREPLACE | unix.MAP_NORESERVE
	b.Call(fmt.Sprintf("map %d MiB of memory", config.Size>>20), unix.SYS_MMAP, address, size,
		space.Int(unix.PROT_READ|unix.PROT_WRITE), space.Int(flags), space.Int(math.MaxUint64))
	b.Call("keep memory out of core dumps", unix.SYS_MADVISE, address, size, space.Int(unix.MADV_DONTDUMP))
	b.Try("advise on huge pages", unix.SYS_MADVISE, address, size,
		space.Int(space.HugePageAdvice(space.HugePageSize()))) // only for speed
	if err := s.Run(&b); err != nil {
		s.Close()
		return nil, err
	}
	return spaceMemory{s, config.Size}, nil
}

func (m spaceMemory) fork() (memoryBacking, error) {
	clone, err := m.Clone()
	return spaceMemory{clone, m.size}, err
}

// peek goes through /proc, which unlike process_vm_readv leaves shared pages shared.
func (m spaceMemory) peek(data []byte, offset int64) error {
	file, err := m.OpenProc("mem", os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.ReadAt(data, space.MemoryAddress+offset); err != nil {
		return m.lostOr(err)
	}
	return nil
}

// lostOr never wraps io.EOF, which /proc gives for a dead process and a reader takes for the end.
func (m spaceMemory) lostOr(err error) error {
	return cmp.Or(m.Err(), fmt.Errorf("read the machine's memory: %s", err.Error()))
}

func (m spaceMemory) Extents() (found []Extent, _ error) {
	file, err := m.OpenProc("pagemap", os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	page := int64(os.Getpagesize())
	add := func(offset int64, _ bool) { found = extent.Append(found, offset, page) }
	if err := space.ScanPages(file, space.MemoryAddress, m.size, add); err != nil {
		return nil, m.lostOr(err)
	}
	return found, nil
}

func (m spaceMemory) usage() (MemoryUsage, error) {
	sizes := map[string]int64{}
	var cpu time.Duration
	for _, name := range []string{"smaps_rollup", "status", "stat"} {
		file, err := m.OpenProc(name, os.O_RDONLY)
		if err != nil {
			return MemoryUsage{}, err
		}
		text, err := io.ReadAll(file)
		file.Close()
		if err != nil {
			return MemoryUsage{}, m.lostOr(err)
		}
		const userTime, systemTime, tick = 13, 14, 10 * time.Millisecond
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); name == "stat" && len(fields) > systemTime {
				user, _ := strconv.Atoi(fields[userTime])
				system, _ := strconv.Atoi(fields[systemTime])
				cpu = time.Duration(user+system) * tick
			} else if len(fields) == 3 && fields[2] == "kB" {
				kilobytes, _ := strconv.ParseInt(fields[1], 10, 64) // the kernel wrote it
				sizes[fields[0]] = kilobytes << 10
			}
		}
	}
	return MemoryUsage{
		Shared:       sizes["Shared_Clean:"] + sizes["Shared_Dirty:"],
		Private:      sizes["Private_Clean:"] + sizes["Private_Dirty:"],
		Proportional: sizes["Pss:"],
		PageTables:   sizes["VmPTE:"],
		CPUTime:      cpu,
	}, nil
}

func (m spaceMemory) SetExpendable(expendable bool) error {
	file, err := m.OpenProc("oom_score_adj", os.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	return space.SetOOMScore(file, "self", expendable)
}
