package hugepage

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

const (
	smallPage  = 4096
	smallPages = Size / smallPage
)

// collapses reports whether this host has huge pages of our size, wants them used, and can say which are split.
var collapses = sync.OnceValue(func() bool {
	setting, err := os.ReadFile("/sys/kernel/mm/transparent_hugepage/enabled")
	if err != nil || bytes.Contains(setting, []byte("[never]")) || space.HugePageSize() != Size {
		return false
	}
	file, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return false
	}
	defer file.Close()
	_, _, err = scanSmallPages(file, 0, smallPage, make([]scanRange, 1))
	return err == nil
})

// region is memory in a space. Its huge pages go by their index.
type region struct {
	space *space.Space
	base  uint64
	count int
}

func (r region) address(index int) uint64 { return r.base + uint64(index)*Size }

// advise appends a hint about some bytes from the start of a huge page.
func (r region) advise(b *space.Batch, index, length, advice int) space.Result {
	return b.Try(
		"advise on memory",
		unix.SYS_MADVISE,
		space.Int(r.address(index)),
		space.Int(length),
		space.Int(advice),
	)
}

// collapse appends calls that copy a huge page's worth of memory to a huge page of its own.
func (r region) collapse(b *space.Batch, index int) space.Result {
	// A fork protects every page, and Linux before 6.18 collapses none unless one is writable.
	r.advise(b, index, smallPage, unix.MADV_POPULATE_WRITE)
	return r.advise(b, index, Size, unix.MADV_COLLAPSE)
}

// faults counts the space's page faults, which include its guest's first write to each shared page.
func (r region) faults() (int, error) {
	const minorFaults = 7 // among the fields after the name
	file, err := r.space.OpenProc("stat", os.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	var text [512]byte
	n, err := file.Read(text[:])
	if err != nil {
		return 0, err
	}
	fields := bytes.Fields(text[bytes.LastIndexByte(text[:n], ')')+1 : n])
	if len(fields) <= minorFaults {
		return 0, fmt.Errorf("%s has too few fields", file.Name())
	}
	return strconv.Atoi(string(fields[minorFaults]))
}

// pagemap is a region's open page map: see Linux's Documentation/admin-guide/mm/pagemap.rst.
type pagemap struct {
	region
	*os.File
}

func (r region) openPagemap() (pagemap, error) {
	file, err := r.space.OpenProc("pagemap", os.O_RDONLY)
	return pagemap{r, file}, err
}

// split lists, in order, the huge pages from first up to end that are mapped as small ones.
func (p pagemap) split(first, end int) (indexes []int, _ error) {
	room := make([]scanRange, 64)
	for at := p.address(first); at < p.address(end); {
		ranges, next, err := scanSmallPages(p.File, at, p.address(end), room)
		if err != nil {
			return nil, err
		}
		for _, r := range ranges {
			for first = max(first, int((r.start-p.base)/Size)); p.address(first) < r.end; first++ {
				indexes = append(indexes, first)
			}
		}
		if len(ranges) < len(room) {
			break
		}
		at = max(next, p.address(first))
	}
	return indexes, nil
}

// census counts the small pages of a huge one. The rest are absent.
type census struct{ own, shared int }

func (p pagemap) census(index int) (c census, _ error) {
	const entrySize, present, exclusive = 8, 1 << 63, 1 << 56
	var entries [smallPages * entrySize]byte
	if _, err := p.ReadAt(entries[:], int64(p.address(index)/smallPage*entrySize)); err != nil {
		return c, err
	}
	for at := 0; at < len(entries); at += entrySize {
		switch binary.LittleEndian.Uint64(entries[at:]) & (present | exclusive) {
		case present | exclusive:
			c.own++
		case present:
			c.shared++
		}
	}
	return c, nil
}
