//go:build vm && linux && amd64

package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
)

func withEachFileStrategy(t *testing.T, test func(*testing.T)) {
	defer func(usual int64) { filemem.PageSize = usual }(filemem.PageSize)
	for _, filemem.PageSize = range []int64{4 << 10, 16 << 10} {
		for _, strategy := range []cow.Strategy{cow.Files, cow.Workers} {
			t.Run(fmt.Sprint(strategy, filemem.PageSize>>10), func(t *testing.T) {
				t.Setenv("KOSA8_MEMORY", string(strategy))
				test(t)
			})
		}
	}
}

// childPIDs lists this process's children that have a name.
func childPIDs(t *testing.T, name string) (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/status"))(t) {
		status, _ := os.ReadFile(path) // the process may have gone
		if strings.HasPrefix(string(status), "Name:\t"+name) &&
			strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", os.Getpid())) {
			pids = append(pids, must(strconv.Atoi(filepath.Base(filepath.Dir(path))))(t))
		}
	}
	return pids
}

func TestVMBareFileForksKeepRegistersAndShareNoWrites(t *testing.T) {
	withEachFileStrategy(t, TestVMBareForksKeepRegistersAndShareNoWrites)
}

func TestVMBareFileForksGoDeepAndLeaveNothing(t *testing.T) {
	const depth, stride = 25, 36 << 10
	held := func() string {
		maps := string(must(os.ReadFile("/proc/self/maps"))(t))
		return fmt.Sprint(
			len(must(os.ReadDir("/proc/self/fd"))(t)),
			" descriptors, ",
			strings.Count(maps, "kvm-vcpu"),
			" vCPUs, ",
			len(childPIDs(t, "kosa8-")),
			" processes",
		)
	}
	withEachFileStrategy(t, func(t *testing.T) {
		check(t, bootBare(t, 64<<20).Close())                 // the first machine opens what all share
		before, others := held(), len(childPIDs(t, "kosa8-")) // an earlier test may have booted the Linux template
		m := bootBare(t, 64<<20)
		if os.Getenv("KOSA8_MEMORY") == "file" && len(childPIDs(t, "kosa8-")) > others {
			t.Error("a VM on file memory has a process")
		}
		for generation := range uint64(depth) {
			child := pausedCopy(t, m)
			touch(t, m, bare.DataAddress)
			check(t, m.Close())
			m = child
			touch(t, m, bare.DataAddress+generation*stride)
		}
		for generation := range int64(depth) {
			if got := byteAt(t, m.Memory(), bare.DataAddress+generation*stride); got != 1 {
				t.Errorf("generation %d left %d", generation, got)
			}
		}
		if check(t, m.Close()); held() != before {
			t.Errorf("%s became %s", before, held())
		}
	})
}

func pausedCopy(t *testing.T, m *Machine) *Machine {
	t.Helper()
	child := must(must(m.Checkpoint(nil))(t).Become(1))(t)[0]
	t.Cleanup(func() { child.Close() })
	return child
}

// The guest's place in its order is in its registers, so a page that a fork takes too early or
// too late is counted twice or not at all.
func TestVMBareFileForksOfABusyGuestLoseNoWrite(t *testing.T) {
	const count, stride = 3000, 20 << 10
	withEachFileStrategy(t, func(t *testing.T) {
		parent, heard := bootBare(t, 64<<20), make(reports, 16)
		parent.SetConsole(heard)
		check(t, bare.Order(parent.Memory(), bare.DataAddress, count, stride))
		check(t, parent.Resume())
		var children []*Machine
		for len(children) < 3 {
			runtime.GC() // preempts with the signal that kicks a vCPU
			children = append(children, pausedCopy(t, parent))
		}
		awaitReport(t, parent, heard)
		for _, child := range children {
			heard := make(reports, 16)
			child.SetConsole(heard)
			check(t, child.Resume())
			awaitReport(t, child, heard)
		}
		for i, m := range append(children, parent) {
			for n := range int64(count) {
				if got := byteAt(t, m.Memory(), bare.DataAddress+n*stride); got != 1 {
					t.Fatalf("machine %d has %d at place %d", i, got, n)
				}
			}
		}
	})
}

func TestVMBareFileMachineOutlivesAFailedFork(t *testing.T) {
	withEachFileStrategy(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "memory")
		check(t, os.Mkdir(dir, 0o700))
		heard := make(reports, 16)
		m := must(
			Boot(t.Context(),
				Config{Kernel: must(bare.WriteKernel(t.TempDir()))(t), Memory: 8 << 20, Dir: dir, Console: heard}),
		)(
			t,
		)
		defer m.Close()
		awaitReport(t, m, heard)
		touch(t, m, bare.DataAddress)
		check(t, os.Remove(dir))
		if _, err := m.Fork(1); err == nil {
			t.Fatal("a fork worked with nowhere to write")
		}
		touch(t, m, bare.DataAddress)
		check(t, os.Mkdir(dir, 0o700))
		if got := byteAt(t, pausedCopy(t, m).Memory(), bare.DataAddress); got != 2 {
			t.Errorf("the next fork has %d, want 2", got)
		}
	})
}

func TestVMBareExpendableWorkerEndsOnlyItsMachine(t *testing.T) {
	t.Setenv("KOSA8_MEMORY", "worker")
	parent := bootBare(t, 8<<20)
	checkpoint := must(parent.Checkpoint(nil))(t)
	check(t, checkpoint.SetExpendable(true))
	child := must(checkpoint.Become(1))(t)[0]
	defer child.Close()
	own, killed := string(must(os.ReadFile("/proc/self/oom_score_adj"))(t)), 0
	for _, pid := range childPIDs(t, "kosa8-worker") {
		if string(must(os.ReadFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid)))(t)) != own {
			check(t, syscall.Kill(pid, syscall.SIGKILL))
			killed++
		}
	}
	if killed != 1 {
		t.Fatalf("%d workers were expendable", killed)
	}
	if <-child.Done(); fault.CodeOf(child.Err()) != fault.GuestFailed {
		t.Errorf("the child ended with %v", child.Err())
	}
	if orders := touch(t, parent, bare.DataAddress); orders != 1 {
		t.Errorf("the parent counts %d orders", orders)
	}
}
