//go:build vm && linux

package filemem

import (
	"os"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestVMFullDiskFailsOnlyTheFork(t *testing.T) {
	dir := vmtest.SmallDisk(t, "4m")
	if dir == "" {
		return
	}
	m, err := New(8<<20, dir, nil)
	check(t, err)
	defer m.Close()
	g := newGuest(t, m, false)
	g.write(0, filled(1<<20, 1))
	fork(t, m)
	g.write(0, filled(PageSize, 0)) // a hole in the next layer
	fork(t, m)
	if os.WriteFile(dir+"/ballast", filled(4<<20, 9), 0o600) == nil {
		t.Fatal("the disk is not full")
	}

	expect(t, m, 0, filled(PageSize, 0))
	g.write(4<<20, filled(1<<20, 2))
	if _, err := m.Fork(); fault.CodeOf(err) != fault.Exhausted {
		t.Fatalf("a fork on a full disk gave %v", err)
	}
	g.write(PageSize, []byte{3})
	check(t, os.Remove(dir+"/ballast"))
	child := fork(t, m)
	expect(t, child, PageSize-1, []byte{0, 3, 1})
	expect(t, child, 4<<20, filled(1<<20, 2))
}
