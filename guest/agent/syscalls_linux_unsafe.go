//go:build linux

package agent

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// reseed mixes the host's entropy into the kernel's pool, and makes every generator take a new key from it at once.
func reseed(random int, entropy string) error {
	var pool struct { // struct rand_pool_info
		bits, size int32
		data       [64]byte
	}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = pool.size * 8
	// unsafe: x/sys has no wrapper for this ioctl. The kernel only reads pool, during the call.
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool)))
	if errno != 0 {
		return os.NewSyscallError("adding entropy", errno)
	}
	return os.NewSyscallError("reseeding", unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0))
}

// restoreSignal gives a signal its default action. os/signal could only set SIG_IGN, which commands would inherit.
func restoreSignal(sig unix.Signal) error {
	var byDefault [4]uint64 // struct sigaction with SIG_DFL
	const maskSize = 8
	// unsafe: x/sys has no sigaction. The kernel only reads byDefault, during the call.
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION,
		uintptr(sig), uintptr(unsafe.Pointer(&byDefault)), 0, maskSize, 0, 0)
	if errno != 0 {
		return os.NewSyscallError("rt_sigaction", errno)
	}
	return nil
}

func addPartition(disk *os.File, number int, start, length int64) error {
	partition := &unix.BlkpgPartition{Start: start, Length: length, Pno: int32(number)}
	// unsafe: x/sys has no wrapper for BLKPG, whose argument points at a second struct. Data is a real pointer, so it
	// keeps partition alive and in place for the call.
	request := unix.BlkpgIoctlArg{Op: unix.BLKPG_ADD_PARTITION, Datalen: int32(unsafe.Sizeof(*partition))}
	request.Data = (*byte)(unsafe.Pointer(partition))
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, disk.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		return errno
	}
	return nil
}
