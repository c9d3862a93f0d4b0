package kvm

import (
	"sync/atomic"
	"unsafe"
)

// setImmediateExit writes the first word of kvm_run, whose other bytes we never set. It needs unsafe because the kernel
// reads the word meanwhile, so the store must be atomic. The mapping is aligned, and outside Go's heap.
func setImmediateExit(run []byte, value uint32) {
	(*atomic.Uint32)(unsafe.Pointer(&run[0])).Store(value << (8 * runImmediateExit))
}
