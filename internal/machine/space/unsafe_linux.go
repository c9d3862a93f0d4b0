package space

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// stubSize is more than either stub needs. What follows a stub is never reached.
const stubSize = 512

func stubStart() unsafe.Pointer

// stubCode needs unsafe because Go has no other way to read a function's instructions. They never move or change.
func stubCode() []byte { return unsafe.Slice((*byte)(stubStart()), stubSize) }

// busyFlag needs unsafe to access shared bytes atomically. A mailbox is aligned, and outside Go's heap.
func busyFlag(box []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&box[boxBusy])) }

// wake needs unsafe because a futex is named by its address, which is mapped and aligned. It never blocks, so it need
// not involve Go's scheduler.
func wake(busy *atomic.Uint32) {
	const futexWake = 1
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(busy)), futexWake, 1)
}

// pinData needs unsafe because a batch's arguments hold addresses in its data. They stay valid until it is unpinned.
func pinData(pins *runtime.Pinner, data []byte) uintptr {
	if len(data) == 0 {
		return 0
	}
	pins.Pin(&data[0])
	return uintptr(unsafe.Pointer(&data[0]))
}
