//go:build vm && linux

package vmm

import (
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func bytesIn(extents []cow.Extent) (sum int64) {
	for _, e := range extents {
		sum += e.Length
	}
	return sum
}

func kernelPreFaults(t *testing.T) bool {
	var system unix.Utsname
	check(t, unix.Uname(&system))
	var major, minor int
	must(fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor))(t)
	return runtime.GOARCH == "amd64" && 100*major+minor >= 611
}

func TestVMRehearsalReadiesPagesAndLeavesNoTrace(t *testing.T) {
	source := newGuest(t)
	checkpoint := must(source.Checkpoint(nil))(t)
	defer checkpoint.Close()
	check(t, source.Close())
	var rehearsed *Machine
	check(t, checkpoint.Rehearse(func(m *Machine) error {
		rehearsed = m
		check(t, m.Resume())
		expect(t, m, "add 5", "5")
		expect(t, m, fmt.Sprintf(writeDisk, "rehearsal"), "")
		return nil
	}))
	if rehearsed.Err() == nil {
		t.Error("the rehearsal's machine still runs")
	}
	hot := checkpoint.hot
	written, used := bytesIn(hot.Written), bytesIn(hot.Used)
	// A search that found every page, or none, would show here.
	if written < 200<<10 || kernelPreFaults(t) && (used < written+200<<10 || used > 5*written) {
		t.Fatalf("the guest wrote %d bytes and used %d", written, used)
	}

	// Before it has run, a fork owns those pages, and they hold what they held.
	child := must(checkpoint.Fork(1))(t)[0]
	defer child.Close()
	if own := must(child.Usage())(t).Private; own < written {
		t.Errorf("a new fork owns %d bytes, and will write %d", own, written)
	}
	differing := 0
	for _, e := range hot.Written {
		want, got := make([]byte, e.Length), make([]byte, e.Length)
		must(checkpoint.Memory().ReadAt(want, e.Offset))(t)
		must(child.Memory().ReadAt(got, e.Offset))(t)
		for i := range want {
			if got[i] != want[i] {
				differing++
			}
		}
	}
	if differing > 16 {
		t.Fatalf("%d bytes differ, and only the VMGenID should", differing)
	}

	check(t, child.Resume())
	expect(t, child, "add 1", "1")
	expect(t, child, readDisk, "")
	grandchild := fork(t, child, 1)[0]
	expect(t, grandchild, "add 10", "11")
	expect(t, child, "add 0", "1")
	later := must(grandchild.Checkpoint(nil))(t)
	defer later.Close()
	restored := must(
		Restore(t.Context(), RestoreConfig{State: must(later.State())(t), Base: later, Disks: make([]Disk, 2)}),
	)(
		t,
	)
	defer restored.Close()
	if !reflect.DeepEqual(restored.hot, hot) {
		t.Error("a stored descendant has lost the hot pages")
	}
}

func TestVMFailedRehearsalChangesNothing(t *testing.T) {
	checkpoint := must(newGuest(t).Checkpoint(nil))(t)
	defer checkpoint.Close()
	failure := errors.New("forgot its lines")
	if err := checkpoint.Rehearse(func(*Machine) error { return failure }); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
	if err := checkpoint.Rehearse((*Machine).Close); fault.CodeOf(err) != fault.WrongState {
		t.Errorf("a rehearsal that closed its machine gave %v", err)
	}
	if checkpoint.hot.Written != nil {
		t.Error("a failed rehearsal left hot pages")
	}
	expect(t, start(t, checkpoint), "add 1", "1")
}
