//go:build vm && linux

package filemem

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/fault"
)

// The test runs itself again in a user namespace, where it may mount a small file system.
func TestVMFullDiskFailsOnlyTheFork(t *testing.T) {
	const variable = "KOSA8_TEST_MEMORY_MOUNT"
	dir := os.Getenv(variable)
	if dir == "" {
		child := exec.Command(os.Args[0], "-test.run=^TestVMFullDiskFailsOnlyTheFork$")
		child.Env = append(os.Environ(), variable+"="+t.TempDir())
		child.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		if out, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	check(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=4m"))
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
