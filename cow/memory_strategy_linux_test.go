package cow

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestStrategyComesFromTheConfigAndThenTheEnvironment(t *testing.T) {
	for _, c := range []struct{ config, variable, want Strategy }{
		{"", "", Spaces}, {"", Files, Files}, {"", Workers, Workers}, {Spaces, Files, Spaces},
		{Files, "nonsense", Files},
	} {
		t.Setenv(strategyVariable, string(c.variable))
		m, err := NewMemory(MemoryConfig{Size: 2 << 20, Strategy: c.config})
		if err != nil {
			t.Fatal(err)
		}
		writeMemory(t, m, 9, []byte("kept"))
		child := forkMemory(t, m)
		m.Close()
		if expectMemory(t, child, 9, []byte("kept")); child.Strategy() != c.want {
			t.Errorf("%+v gave %q", c, child.Strategy())
		}
	}
	if _, _, err := DefaultStrategy(); fault.CodeOf(err) != fault.Invalid ||
		!strings.Contains(err.Error(), "KOSA8_MEMORY") {
		t.Errorf("a bad variable gave %v", err)
	}
	if _, err := NewMemory(
		MemoryConfig{Size: 2 << 20, Strategy: Files, Dir: os.Args[0]},
	); fault.CodeOf(
		err,
	) != fault.Invalid {
		t.Errorf("a file for a folder gave %v", err)
	}
}

// The test runs itself again under the rule of a container's usual seccomp profile.
func TestFilesStandInWhereSpacesAreNotAllowed(t *testing.T) {
	const variable = "KOSA8_TEST_NO_SPACES"
	t.Setenv(strategyVariable, "")
	if os.Getenv(variable) == "" {
		if _, notice, err := DefaultStrategy(); notice != "" || err != nil {
			t.Fatalf("where spaces work: %q, %v", notice, err)
		}
		t.Setenv(variable, "1")
		if out, err := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$").CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	refusePidfdGetfd(t)
	if strategy, notice, err := DefaultStrategy(); strategy != Files || !strings.Contains(notice, "SYS_PTRACE") ||
		err != nil {
		t.Errorf("got %q, %q, %v", strategy, notice, err)
	}
	m := testMemory(t, 2<<20)
	writeMemory(t, m, 0, []byte("works"))
	expectMemory(t, forkMemory(t, m), 0, []byte("works"))
	if _, err := NewMemory(MemoryConfig{Size: 2 << 20, Strategy: Spaces}); fault.CodeOf(err) != fault.Unavailable {
		t.Errorf("asking for spaces by name gave %v", err)
	}
}

func refusePidfdGetfd(t *testing.T) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_PIDFD_GETFD, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		t.Fatal(err)
	}
	// unsafe: x/sys has no wrapper for seccomp. The kernel only reads program, during the call.
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(
		unix.SYS_SECCOMP,
		unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(program)),
	); errno != 0 {
		t.Fatal(errno)
	}
}
