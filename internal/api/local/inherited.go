package local

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// CloseInherited returns a nil entry, which closes the descriptor in a child, up to the last one that would survive
// exec. A daemon that kept a pipe from the caller's parent would make that parent wait for ever.
func CloseInherited() []*os.File {
	const firstExtra = 3
	count := 0
	entries, _ := os.ReadDir("/dev/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			count = max(count, fd+1-firstExtra)
		}
	}
	return make([]*os.File, count)
}
