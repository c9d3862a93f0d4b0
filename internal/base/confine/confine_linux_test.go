package confine

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The test runs itself again, since nothing undoes confinement.
func TestAConfinedProcessReachesOnlyItsHome(t *testing.T) {
	const variable = "KOSA8_TEST_CONFINE"
	dir := os.Getenv(variable)
	at := func(name string) string { return filepath.Join(dir, name) }
	if dir == "" {
		dir = t.TempDir()
		socket, err := net.Listen("unix", at("s"))
		err = errors.Join(err, os.Mkdir(at("home"), 0o700), os.Mkdir(at("moved"), 0o700),
			os.Symlink(at("moved"), at("home/disks")),
			os.WriteFile(at("secret"), nil, 0o600), os.WriteFile(at("bundle"), nil, 0o600))
		if err != nil {
			t.Fatal(err)
		}
		defer socket.Close()
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"="+dir)
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	abi, err := Files(Access{Home: at("home"), Read: []string{at("bundle"), at("missing")}})
	filtered, filterErr := Calls()
	if abi == 0 || !filtered {
		t.Fatalf("this test needs Landlock and seccomp: %v, %v", err, filterErr)
	}
	read := func(name string) error { _, err := os.ReadFile(at(name)); return err }
	write := func(name string) error { return os.WriteFile(at(name), nil, 0o600) }
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err = errors.Join(err, read("bundle"), write("home/a"), write("home/disks/a"), read("home/a")); err != nil {
		t.Fatal(err)
	}
	listener.Close()
	_, dialErr := net.Dial("unix", at("s"))
	_, procErr := os.ReadFile("/proc/self/root" + at("secret"))
	for what, err := range map[string]error{
		"read beside the home":   read("secret"),
		"read through /proc":     procErr,
		"write beside the home":  write("new"),
		"write what it may read": write("bundle"),
		"link out of the home":   os.Symlink(dir, at("home/out")),
		"change an owner":        os.Chown(at("secret"), os.Getuid(), -1),
		"reach a Unix socket":    dialErr,
		"run a program":          exec.Command("/bin/true").Run(),
		"make a namespace":       unix.Unshare(syscall.CLONE_NEWNS),
	} {
		if !errors.Is(err, fs.ErrPermission) {
			t.Errorf("it could %s: %v", what, err)
		}
	}
}
