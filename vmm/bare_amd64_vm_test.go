//go:build vm && linux && amd64

package vmm

import (
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
)

// reports receives the bytes that a bare guest writes.
type reports chan byte

func (r reports) Write(data []byte) (int, error) {
	r <- data[0]
	return 1, nil
}

func bootBare(t *testing.T, memory int64) *Machine {
	t.Helper()
	heard := make(reports, 16)
	m := must(
		Boot(t.Context(), Config{Kernel: must(bare.WriteKernel(t.TempDir()))(t), Memory: memory, Console: heard}),
	)(
		t,
	)
	t.Cleanup(func() { m.Close() })
	awaitReport(t, m, heard)
	return m
}

func awaitReport(t *testing.T, m *Machine, heard reports) byte {
	t.Helper()
	select {
	case orders := <-heard:
		check(t, m.Pause())
		m.SetConsole(nil)
		return orders
	case <-m.Done():
		t.Fatal(m.Err())
		return 0
	}
}

// touch has a paused bare guest add one to a byte, and returns how many orders it has done.
func touch(t *testing.T, m *Machine, address uint64) byte {
	t.Helper()
	heard := make(reports, 16)
	m.SetConsole(heard)
	check(t, bare.Order(m.Memory(), address, 1, 0))
	check(t, m.Resume())
	return awaitReport(t, m, heard)
}

func byteAt(t *testing.T, ram cow.Sparse, address int64) byte {
	t.Helper()
	data := []byte{0}
	must(ram.ReadAt(data, address))(t)
	return data[0]
}

func TestVMBareForksKeepRegistersAndShareNoWrites(t *testing.T) {
	const high = 4 << 30 // beyond the hole
	parent := bootBare(t, 5<<30)
	touch(t, parent, high)
	children := must(must(parent.Checkpoint(nil))(t).Become(5))(t)
	for i, child := range children {
		defer child.Close()
		for n := range i + 1 {
			if orders := touch(t, child, high); int(orders) != n+2 {
				t.Fatalf("child %d counts %d orders, want %d", i, orders, n+2)
			}
		}
	}
	for i, child := range children {
		if got := byteAt(t, child.Memory(), high); int(got) != i+2 {
			t.Errorf("child %d has %d, want %d", i, got, i+2)
		}
	}
	if got := byteAt(t, parent.Memory(), high); got != 1 {
		t.Errorf("the parent has %d, want 1", got)
	}
}
