package hugepage

import (
	"os"
	"runtime"
	"unsafe" // PAGEMAP_SCAN takes the address of a structure, which holds the address of its output

	"golang.org/x/sys/unix"
)

// From <linux/fs.h>, since Linux 6.7.
const (
	pagemapScan   = 0xc0606610
	pageIsPresent = 1 << 3
	pageIsHuge    = 1 << 6
)

// scanRequest mirrors struct pm_scan_arg.
type scanRequest struct {
	size, flags, start, end, walkEnd    uint64
	vec, vecLen, maxPages               uint64
	inverted, required, anyOf, returned uint64
}

// scanRange mirrors struct page_region.
type scanRange struct{ start, end, categories uint64 }

// scanSmallPages fills found with ranges of addresses that are in small pages, and says where it stopped.
func scanSmallPages(pagemap *os.File, start, end uint64, found []scanRange) (_ []scanRange, next uint64, _ error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	pins.Pin(&found[0])
	request := scanRequest{
		size: uint64(unsafe.Sizeof(scanRequest{})), start: start, end: end,
		vec: uint64(uintptr(unsafe.Pointer(&found[0]))), vecLen: uint64(len(found)),
		inverted: pageIsHuge, required: pageIsPresent | pageIsHuge,
	}
	count, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		return nil, 0, os.NewSyscallError("PAGEMAP_SCAN", errno)
	}
	return found[:count], request.walkEnd, nil
}
