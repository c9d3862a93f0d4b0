package kvm

import (
	"errors"
	"math/bits"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

const (
	hugePage = 2 << 20
	// maxDirtyLog keeps a slot's bitmap within a mailbox. It covers 64 GiB.
	maxDirtyLog = 2 << 20
	// maxProbed bounds the huge pages that Touched searches for reads.
	maxProbed = 64
	// cheapGap is how many pages KVM maps in about the time of one more call.
	cheapGap = 3
)

var pageSize = int64(os.Getpagesize())

// usesHotPages is false for memory in files, whose next fork would have to write out every unshared page.
func (v *vm) usesHotPages() bool {
	_, cloned := v.host.(*space.Space)
	return cloned
}

// unshareHot appends calls that copy the pages which the guest will write. Left to the guest,
// each takes up to three exits. Linux before 5.14 refuses, as it may any of these hints.
func (v *vm) unshareHot(b *space.Batch) {
	b.Grow(len(v.board.Hot.Written)+len(v.board.Hot.Used), len(v.board.Hot.Used)*preFaultMemory.size())
	for _, e := range v.board.Hot.Written {
		b.Try("unshare pages", unix.SYS_MADVISE,
			space.Int(v.base+uint64(e.Offset)), space.Int(e.Length), space.Int(unix.MADV_POPULATE_WRITE))
	}
}

// mapHot appends calls that enter the hot pages in the VM's page tables.
func (v *vm) mapHot(b *space.Batch, vcpu space.Arg) {
	if v.preFaults {
		for _, e := range v.board.Hot.Used {
			v.preFault(b, vcpu, e)
		}
	}
}

func (v *vm) preFault(b *space.Batch, vcpu space.Arg, e cow.Extent) {
	for _, r := range v.board.RAM {
		if within := e.Offset - r.Offset; within >= 0 && within < r.Size {
			preFaultMemory.try(b, vcpu, b.Words(r.Address+uint64(within), uint64(e.Length), 0, 0, 0, 0, 0, 0))
		}
	}
}

// Prefault implements hv.Prefaulter.
func (v *vm) Prefault() error {
	if len(v.board.Hot.Written) == 0 {
		return nil
	}
	b := new(space.Batch)
	v.unshareHot(b)
	v.mapHot(b, v.vcpus[0].fd)
	return v.host.Run(b)
}

// Watch implements hv.Prefaulter. While KVM logs writes, it also maps each small page by itself.
func (v *vm) Watch() error {
	if !v.usesHotPages() {
		return errors.ErrUnsupported
	}
	b := new(space.Batch)
	for slot, region := range v.board.RAM {
		v.addSlot(b, v.fd, slot, memLogDirty, region)
	}
	return v.host.Run(b)
}

// Touched implements hv.Prefaulter.
func (v *vm) Touched() (hot hv.HotPages, err error) {
	if hot.Written, err = v.written(); err != nil || !v.preFaults {
		return hot, err
	}
	hot.Used, err = v.usedAround(hot.Written)
	return hot, err
}

// pageList gathers pages, in ascending order, until it is out of room. No extent leaves its huge page.
type pageList struct {
	extents []cow.Extent
	room    int64
	bridge  int64 // a gap up to this long is taken in
}

func (l *pageList) add(offset int64) {
	last, start := len(l.extents)-1, offset
	joins := false
	if last >= 0 && l.extents[last].Offset/hugePage == offset/hugePage {
		if end := l.extents[last].Offset + l.extents[last].Length; offset-end <= l.bridge {
			start, joins = end, true
		}
	}
	length := offset + pageSize - start
	switch l.room -= length; {
	case l.room < 0:
	case joins:
		l.extents[last].Length += length
	default:
		l.extents = append(l.extents, cow.Extent{Offset: offset, Length: length})
	}
}

func (v *vm) written() ([]cow.Extent, error) {
	pages := pageList{room: hv.MaxHotWritten}
	for slot, region := range v.board.RAM {
		words := int(region.Size/pageSize+63) / 64
		if 8*words > maxDirtyLog {
			continue
		}
		b := new(space.Batch)
		log, bitmap := b.Words(uint64(slot), 0), b.Reserve(8*words) // struct kvm_dirty_log
		b.Point(log, 8, bitmap)
		getDirtyLog.on(b, v.fd, log)
		if err := v.host.Run(b); err != nil {
			return nil, err
		}
		for i := range words {
			for word := le.Uint64(b.Bytes(bitmap)[8*i:]); word != 0; word &= word - 1 {
				pages.add(region.Offset + int64(64*i+bits.TrailingZeros64(word))*pageSize)
			}
		}
	}
	return pages.extents, nil
}

// usedAround finds the pages in use in the huge pages that the writes split, and in their
// neighbours, where the guest's allocator goes next. A huge page that stays whole costs a copy
// one fault, however much of it is read.
//
// KVM keeps no log of reads, but it counts the pages that it has mapped. So a page is mapped
// here, and if the count stays as it was, the guest had been there first.
func (v *vm) usedAround(written []cow.Extent) ([]cow.Extent, error) {
	count, err := v.openCounter("pages_4k")
	if err != nil || count == nil {
		return written, err
	}
	var split []int64
	for _, e := range written {
		start := e.Offset &^ (hugePage - 1)
		split = append(split, max(start-hugePage, 0), start, min(start+hugePage, v.board.Memory.Size()-hugePage))
	}
	slices.Sort(split)
	split = slices.Compact(split)
	pages := pageList{room: hv.MaxHotUsed, bridge: cheapGap * pageSize}
	for _, start := range split[:min(len(split), maxProbed)] {
		b := new(space.Batch)
		counts := []space.Buffer{count.read(b)}
		for offset := start; offset < start+hugePage; offset += pageSize {
			v.preFault(b, v.vcpus[0].fd, cow.Extent{Offset: offset, Length: pageSize})
			counts = append(counts, count.read(b))
		}
		if err := v.host.Run(b); err != nil {
			return nil, err
		}
		for i := range counts[1:] {
			if slices.Equal(b.Bytes(counts[i]), b.Bytes(counts[i+1])) {
				pages.add(start + int64(i)*pageSize)
			}
		}
	}
	return pages.extents, count.close(v.host)
}

// counter is one of a VM's statistics, in a file that is open in its host.
type counter struct{ fd, offset space.Int }

// openCounter returns nil if KVM keeps no statistic of that name.
func (v *vm) openCounter(name string) (*counter, error) {
	const enough = 64 << 10 // for the header and all descriptors
	b := new(space.Batch)
	fd, file := getStatsFD.on(b, v.fd, space.Int(0)), b.Reserve(enough)
	b.Call("read KVM's statistics", unix.SYS_PREAD64, fd, file, space.Int(enough), space.Int(0))
	if err := v.host.Run(b); err != nil {
		return nil, err
	}
	c, data := &counter{fd: b.Value(fd)}, b.Bytes(file)
	field := func(offset int) int { return int(le.Uint32(data[offset:])) }
	size := statsName + field(statsNameSize)
	for i, at := 0, field(statsFirst); i < field(statsCount) && at+size <= enough; i, at = i+1, at+size {
		if unix.ByteSliceToString(data[at+statsName:at+size]) == name {
			c.offset = space.Int(field(statsData) + field(at+statsOffset))
			return c, nil
		}
	}
	return nil, c.close(v.host)
}

// read appends a call that fills the buffer with the counter's value.
func (c *counter) read(b *space.Batch) space.Buffer {
	value := b.Reserve(8)
	b.Call("read a statistic of KVM's", unix.SYS_PREAD64, c.fd, value, space.Int(8), c.offset)
	return value
}

func (c *counter) close(host space.Host) error {
	b := new(space.Batch)
	b.Call("close KVM's statistics", unix.SYS_CLOSE, c.fd)
	return host.Run(b)
}
