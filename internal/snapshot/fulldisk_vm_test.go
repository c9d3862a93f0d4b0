//go:build vm && linux

package snapshot

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/fault"
)

// The test runs itself again in a user namespace, where it may mount a small file system.
func TestVMRealFullDisk(t *testing.T) {
	const variable = "KOSA8_TEST_SNAPSHOT_MOUNT"
	dir := os.Getenv(variable)
	if dir == "" {
		child := exec.Command(os.Args[0], "-test.run=^TestVMRealFullDisk$")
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
	must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=2m"))
	s := open(t, dir)
	first := noise(1, 300)
	save(t, s, "first", first)
	_, err := s.Replace(ctx, named("first"), holding(dense(noise(2, 300))))
	wantCode(t, err, fault.Exhausted, "no space")
	wantStored(t, s, "first", first)
	second := everyOther(first, 3)
	save(t, s, "second", second)
	must(t, s.Remove(named("first")))
	wantCode(t, s.Collect(ctx), fault.Exhausted, "no space")
	wantStored(t, s, "second", second)
	removeAll(t, s)
}
