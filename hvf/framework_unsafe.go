package hvf

import (
	"fmt"
	"unsafe"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// framework makes C calls. Without cgo a pointer crosses to C as a uintptr, so this file needs unsafe. Each is
// converted in a call marked uintptrescapes, which keeps its target alive and in place until C returns.
type framework struct {
	host
	addresses []uintptr // by function
}

// value calls a function that cannot fail, or that fails by returning 0.
//
//go:uintptrescapes
func (f *framework) value(fn function, args ...uintptr) uintptr {
	return f.invoke(f.addresses[fn], args...)
}

// call calls a function that returns a status.
//
//go:uintptrescapes
func (f *framework) call(fn function, args ...uintptr) error {
	return failure(fn, f.invoke(f.addresses[fn], args...))
}

func failure(fn function, result uintptr) error {
	switch code := status(result); code { // the upper half of the register is undefined
	case 0:
		return nil
	case statusNoResources:
		if fn == vmCreate {
			return fault.New(fault.Exhausted, "%s: %w; macOS allows about 128 virtual machines in all, "+
				"so remove or stop some sandboxes, or ask for fewer", functionNames[fn], code)
		}
		return fault.New(fault.Exhausted, "%s: %w; close some machines", functionNames[fn], code)
	default:
		return fmt.Errorf("%s: %w", functionNames[fn], code)
	}
}

// get calls a function whose last argument points to its result, of 32 or 64 bits.
func (f *framework) get(fn function, args ...uintptr) (uint64, error) {
	var result uint64
	var err error
	switch len(args) { // a pointer is only kept safe if it is converted in the call itself
	case 0:
		err = f.call(fn, uintptr(unsafe.Pointer(&result)))
	case 1:
		err = f.call(fn, args[0], uintptr(unsafe.Pointer(&result)))
	default:
		err = f.call(fn, args[0], args[1], uintptr(unsafe.Pointer(&result)))
	}
	return result, err
}

func (f *framework) createVCPU() (id uintptr, last *exit, err error) {
	err = f.call(vcpuCreate, uintptr(unsafe.Pointer(&id)), uintptr(unsafe.Pointer(&last)), 0)
	return id, last, err
}

func (f *framework) kick(vcpus []uintptr) error {
	return f.call(vcpusExit, uintptr(unsafe.Pointer(&vcpus[0])), uintptr(len(vcpus)))
}

func (f *framework) readGICState(object uintptr, into []byte) error {
	return f.call(gicStateData, object, uintptr(unsafe.Pointer(unsafe.SliceData(into))))
}

func (f *framework) writeGICState(state []byte) error {
	return f.call(gicSetState, uintptr(unsafe.Pointer(unsafe.SliceData(state))), uintptr(len(state)))
}

type vector [16]byte

// newVector is aligned as C expects, which no Go type promises, so it needs unsafe to see the address. It is on the
// heap, so it never moves.
//
//go:noinline
func newVector() *vector {
	room := new([32]byte)
	return (*vector)(room[-uintptr(unsafe.Pointer(room))&15:])
}

func (f *framework) getVector(vcpu, n uintptr) (vector, error) {
	value := newVector()
	err := f.call(getVectorRegister, vcpu, n, uintptr(unsafe.Pointer(value)))
	return *value, err
}

func (f *framework) setVector(vcpu, n uintptr, value vector) error {
	return f.callWithVector(setVectorRegister, vcpu, n, uintptr(unsafe.Pointer(&value)))
}

// callWithVector calls a function whose third argument is a vector, passed by value.
//
//go:uintptrescapes
func (f *framework) callWithVector(fn function, first, second, pointer uintptr) error {
	return failure(fn, f.invoke(f.withVector, first, second, pointer, f.addresses[fn]))
}
