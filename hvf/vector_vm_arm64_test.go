//go:build vm

package hvf

import "testing"

// callStub calls the stub as C would, with a target that stores its two integers and V0.
func callStub(stub uintptr, first, second uint64, value *vector, received *[4]uint64)

func TestVMArm64StubPassesAWholeVectorInV0(t *testing.T) {
	value := vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}
	var received [4]uint64
	callStub(withVectorAddress, 77, 31, &value, &received)
	if want := [...]uint64{77, 31, le.Uint64(value[:]), le.Uint64(value[8:])}; received != want {
		t.Fatalf("got %#x, want %#x", received, want)
	}
}
