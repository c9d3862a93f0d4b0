package kvm

import (
	"runtime"
	"unsafe"
)

// counterFrequency is the rate of the system counter in hertz. KVM cannot change it for a guest.
func counterFrequency() uint64

// hereIndirect is here for an argument that consists of these words and then a pointer to value.
func (r request) hereIndirect(fd int, value []byte, words ...uint64) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&value[0])
	_, err := r.here(fd, encodeWords(append(words, uint64(uintptr(unsafe.Pointer(&value[0]))))...))
	return err
}
