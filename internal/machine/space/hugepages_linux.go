package space

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// HugePageSize is that of the host's transparent huge pages, or 0 if it has none.
var HugePageSize = sync.OnceValue(func() int64 {
	text, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
	size, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return size
})

// HugePageAdvice is what to tell madvise of guest memory. With 64 KiB pages a huge one has 512 MiB, all of which a
// guest would take by touching one byte.
func HugePageAdvice(size int64) int {
	const largestUseful = 32 << 20
	if size > largestUseful {
		return unix.MADV_NOHUGEPAGE
	}
	return unix.MADV_HUGEPAGE
}
