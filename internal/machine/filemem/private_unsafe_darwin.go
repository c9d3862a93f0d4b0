package filemem

import (
	"fmt"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

var mincore = sync.OnceValues(func() (uintptr, error) { return purego.Dlsym(purego.RTLD_DEFAULT, "mincore") })

// privatePages finds the pages that are not, or no longer, a file's. x/sys lacks the call, so it needs unsafe.
func (v *View) privatePages() (Pages, error) {
	const inCore, pagedOut, anonymous = 0x01, 0x20, 0x80 // from sys/mman.h
	hostPage := int64(os.Getpagesize())
	states := make([]byte, v.size/hostPage)
	function, err := mincore()
	if err == nil {
		failed, _, errno := purego.SyscallN(function,
			uintptr(v.Address()), uintptr(v.size), uintptr(unsafe.Pointer(&states[0])))
		if int32(failed) != 0 {
			err = syscall.Errno(errno)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("find the changed memory: %w", err)
	}
	private := v.empty()
	for n, state := range states {
		if state&anonymous != 0 && state&(inCore|pagedOut) != 0 {
			private.add(v.touched(Extent{Offset: int64(n) * hostPage, Length: 1}))
		}
	}
	return private, nil
}
