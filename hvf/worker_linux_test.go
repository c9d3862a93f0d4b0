package hvf

import (
	"fmt"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/worker"
)

// fatalRules stands in for the test in a worker, where a broken rule ends the process.
type fatalRules struct{ testing.TB }

func (fatalRules) Cleanup(func())                    {}
func (fatalRules) Errorf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

// countingGuest adds one to X7 each time that it is resumed, stores it in the page of that
// number, and reports it.
func countingGuest(pc uint64) step {
	return [...]step{
		func(_ *fakeVM, c *fakeCPU) *fakeExit {
			c.general[7]++
			return nil
		},
		func(v *fakeVM, c *fakeCPU) *fakeExit {
			return store(ramBase+uintptr(c.general[7])*fakePage, byte(c.general[7]))(v, c)
		},
		trap(0x93070046, parkingLot),
	}[(pc-entryPoint)/4%3]
}

var openWithWorkers = worker.Register("imitation", func() (hv.Hypervisor, error) {
	mac := newFakeMac(fatalRules{})
	mac.code = countingGuest
	return open(mac.host())
})

// This is how a Mac runs it all: memory in files, and each VM in a process of its own.
func TestForksOfForksInWorkers(t *testing.T) {
	const generations = 4
	h := must(openWithWorkers())(t)
	memory := must(cow.NewMemory(cow.MemoryConfig{Size: ramSize, Strategy: cow.Workers, Dir: t.TempDir()}))(t)
	var family []*cow.Memory
	var state []byte
	for count := 1; count <= generations; count++ {
		defer memory.Close()
		board := boardOf(2, memory)
		var vm hv.VM
		if state == nil {
			vm = must(h.Boot(board, hv.Entry{PC: entryPoint}))(t)
		} else {
			vm = must(h.Load(board, state))(t)
		}
		defer vm.Close()
		countTo := func(want int, clocksFrom []byte) {
			check(t, vm.Resume(clocksFrom))
			if got := receive(t, board.Bus.(bus).writes); got != fmt.Sprintf("%#x: %02x", parkingLot, want) {
				t.Fatalf("generation %d reports %s, want %d", count, got, want)
			}
			check(t, vm.Pause())
		}
		countTo(count, state)
		state = must(vm.Save())(t)
		family, memory = append(family, memory), must(memory.Fork())(t)
		countTo(count+1, nil)
		countTo(count+2, nil)
	}
	defer memory.Close()
	for i, m := range append(family, memory) {
		reached := i + 3
		if m == memory {
			reached = generations
		}
		for page, data := 1, []byte{0}; page < 10; page++ {
			want := byte(page)
			if page > reached {
				want = 0
			}
			if must(m.ReadAt(data, int64(page)*fakePage))(t); data[0] != want {
				t.Errorf("copy %d has %d in page %d, want %d", i, data[0], page, want)
			}
		}
	}
}
