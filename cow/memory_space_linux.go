package cow

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// spaceMemory is private anonymous memory in a helper process.
type spaceMemory struct {
	space *space.Space
	size  int64
}

func newSpaceMemory(config MemoryConfig) (memoryBacking, error) {
	s, err := space.Start(config.Device)
	if err != nil {
		return nil, err
	}
	address, size := space.Int(space.MemoryAddress), space.Int(config.Size)
	var b space.Batch
	b.Call(fmt.Sprintf("map %d MiB of memory", config.Size>>20), unix.SYS_MMAP, address, size, space.Int(unix.PROT_READ|unix.PROT_WRITE),
		space.Int(unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE|unix.MAP_NORESERVE), space.Int(math.MaxUint64))
	b.Call("keep memory out of core dumps", unix.SYS_MADVISE, address, size, space.Int(unix.MADV_DONTDUMP))
	b.Try("ask for huge pages", unix.SYS_MADVISE, address, size, space.Int(unix.MADV_HUGEPAGE)) // forks are only slower without
	if err := s.Run(&b); err != nil {
		s.Close()
		return nil, err
	}
	return spaceMemory{s, config.Size}, nil
}

func (m spaceMemory) fork() (memoryBacking, error) {
	clone, err := m.space.Clone()
	if err != nil {
		return nil, err
	}
	return spaceMemory{clone, m.size}, nil
}

// spaceRanges joins neighbours, since the kernel pins pages anew for every range.
func spaceRanges(extents []Extent) []unix.RemoteIovec {
	ranges := make([]unix.RemoteIovec, 0, len(extents))
	for _, e := range extents {
		base := uintptr(space.MemoryAddress + e.Offset)
		if last := len(ranges) - 1; last >= 0 && ranges[last].Base+uintptr(ranges[last].Len) == base {
			ranges[last].Len += int(e.Length)
		} else {
			ranges = append(ranges, unix.RemoteIovec{Base: base, Len: int(e.Length)})
		}
	}
	return ranges
}

func (m spaceMemory) gather(data []byte, from []Extent) error {
	return m.space.Read(data, spaceRanges(from))
}

func (m spaceMemory) scatter(data []byte, to []Extent) error {
	return m.space.Write(data, spaceRanges(to))
}

// peek goes through /proc, which unlike process_vm_readv leaves shared pages shared.
func (m spaceMemory) peek(data []byte, offset int64) error {
	file, err := m.space.OpenProc("mem", os.O_RDONLY)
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
	return cmp.Or(m.err(), fmt.Errorf("read the machine's memory: %s", err.Error()))
}

func (m spaceMemory) extents() ([]Extent, error) {
	const presentOrSwapped = 3 << 62
	file, err := m.space.OpenProc("pagemap", os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var found []Extent
	page := int64(os.Getpagesize())
	buffer := make([]byte, 64<<10)
	for offset := int64(0); offset < m.size; {
		entries := buffer[:min(int64(len(buffer)), (m.size-offset)/page*8)]
		if _, err := file.ReadAt(entries, (space.MemoryAddress+offset)/page*8); err != nil {
			return nil, m.lostOr(err)
		}
		for ; len(entries) > 0; entries, offset = entries[8:], offset+page {
			if binary.LittleEndian.Uint64(entries)&presentOrSwapped == 0 {
				continue
			}
			if last := len(found) - 1; last >= 0 && found[last].Offset+found[last].Length == offset {
				found[last].Length += page
			} else {
				found = append(found, Extent{offset, page})
			}
		}
	}
	return found, nil
}

func (m spaceMemory) usage() (MemoryUsage, error) {
	sizes := map[string]int64{}
	for _, name := range []string{"smaps_rollup", "status"} {
		file, err := m.space.OpenProc(name, os.O_RDONLY)
		if err != nil {
			return MemoryUsage{}, err
		}
		text, err := io.ReadAll(file)
		file.Close()
		if err != nil {
			return MemoryUsage{}, m.lostOr(err)
		}
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) == 3 && fields[2] == "kB" {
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
	}, nil
}

func (m spaceMemory) setExpendable(expendable bool) error {
	own, err := os.ReadFile("/proc/self/oom_score_adj")
	if err != nil {
		return err
	}
	score, err := strconv.Atoi(string(bytes.TrimSpace(own)))
	if err != nil {
		return err
	}
	if expendable {
		score = min(score+800, 1000)
	}
	file, err := m.space.OpenProc("oom_score_adj", os.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.WriteString(strconv.Itoa(score))
	return err
}

func (m spaceMemory) mapping() space.Mapping { return space.MappedAt(m.space, space.MemoryAddress) }
func (m spaceMemory) done() <-chan struct{}  { return m.space.Done() }
func (m spaceMemory) err() error             { return m.space.Err() }

func (m spaceMemory) close() error {
	m.space.Close()
	return nil
}
