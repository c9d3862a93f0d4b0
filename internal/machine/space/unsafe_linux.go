package space

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// stubSize is more than either stub needs. What follows a stub is never reached.
const stubSize = 512

func stubStart() unsafe.Pointer

func stubCode() []byte { return unsafe.Slice((*byte)(stubStart()), stubSize) }

func turnOf(box []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&box[boxTurn])) }

// wake never blocks, so it need not involve Go's scheduler.
func wake(turn *atomic.Uint32) {
	const futexWake = 1
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(turn)), futexWake, 1) // the word is mapped and aligned
}
