package space

import (
	"runtime"
	"unsafe"
)

// pinData returns the address that data keeps until it is unpinned.
func pinData(pins *runtime.Pinner, data []byte) uintptr {
	if len(data) == 0 {
		return 0
	}
	pins.Pin(&data[0])
	return uintptr(unsafe.Pointer(&data[0]))
}
