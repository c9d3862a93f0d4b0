package kvm

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// here makes the ioctl in this process, on a buffer that holds no pointers. It may be nil.
func (r request) here(fd int, buffer []byte) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(r.code), uintptr(unsafe.Pointer(unsafe.SliceData(buffer))))
		if errno == 0 {
			return int(result), nil
		} else if errno != unix.EINTR {
			return 0, fmt.Errorf("%s: %w", r.name, errno)
		}
	}
}

// hereInt is here for an ioctl that takes a number.
func (r request) hereInt(fd, arg int) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(r.code), uintptr(arg))
	if errno != 0 {
		return 0, fmt.Errorf("%s: %w", r.name, errno)
	}
	return int(result), nil
}

// setImmediateExit writes the first word of kvm_run, whose other bytes we never set.
func setImmediateExit(run []byte, value uint32) {
	(*atomic.Uint32)(unsafe.Pointer(&run[0])).Store(value << (8 * runImmediateExit))
}
