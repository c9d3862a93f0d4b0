package vmtest

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
)

// SmallDisk returns a file system of the given size, such as "4m". Mounting needs a user namespace, so it first runs
// the test again in one, and returns an empty path to the test that then has nothing left to do.
func SmallDisk(t *testing.T, size string) (dir string) {
	t.Helper()
	const variable = "KOSA8_TEST_MOUNT"
	if dir = os.Getenv(variable); dir != "" {
		check(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
		return dir
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+t.TempDir())
	child.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return ""
}
