package filemem

import (
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A view is many mappings at addresses of our choice, which unix.Mmap cannot make, so this file needs unsafe. Every
// pointer here is into the view's own reservation, outside Go's heap.

const hugePage = 2 << 20

func addressOf(data []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(data)))) }

// Address is that of the first byte. It is a multiple of 2 MiB.
func (v *View) Address() uint64 { return addressOf(v.data) }

// reserve claims addresses for the view, so that its pieces replace nothing but each other.
func (v *View) reserve() error {
	size := v.size + hugePage
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size),
		unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return err
	}
	v.reserved = unsafe.Slice((*byte)(start), size)
	v.data = v.reserved[-addressOf(v.reserved)%hugePage:][:v.size:v.size]
	return nil
}

func (v *View) place(p Piece) error {
	fd, offset, flags := -1, int64(0), unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_NORESERVE
	if p.File != nil {
		fd, offset = int(p.File.Fd()), p.Offset
	} else {
		flags |= unix.MAP_ANON
	}
	data := v.data[p.Offset:][:p.Length]
	_, err := unix.MmapPtr(fd, offset, unsafe.Pointer(&data[0]), uintptr(len(data)),
		unix.PROT_READ|unix.PROT_WRITE, flags)
	if err == nil && p.File == nil && p.Length >= hugePage {
		preferHugePages(data)
	}
	return err
}

func (v *View) unmap() {
	_ = unix.MunmapPtr(unsafe.Pointer(&v.reserved[0]), uintptr(len(v.reserved))) // our own mapping
}

// guarded turns a page fault that the host cannot serve into an error, where it would end the process.
func guarded(access func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch failure := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = fault.New(fault.GuestFailed,
				"the host could not read a file that holds the machine's memory; check its disk")
		default:
			panic(failure)
		}
	}()
	access()
	return nil
}

// fence orders all earlier accesses before all later ones, as a guest on another core sees them.
// On arm64 that takes both a store-release and a load-acquire.
func fence() {
	var word atomic.Uint32
	word.Store(1)
	word.Load()
}
