package hvf

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

func TestMain(m *testing.M) {
	filemem.PageSize = max(filemem.PageSize, fakePage)
	os.Exit(m.Run())
}

const (
	ramBase     = 0x80000000
	ramSize     = 8 << 20
	entryPoint  = ramBase + 2<<20
	entryArg    = ramBase + 0x10000
	device      = 0x0c000000
	parkingLot  = device + 0x100 // a write here parks the vCPU
	testTimeout = time.Minute
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func wantError(t *testing.T, err error, code fault.Code, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if fault.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
			t.Fatalf("got %v (%s), want %s with %q", err, fault.CodeOf(err), code, text)
		}
	}
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(testTimeout):
		t.Fatal("nothing happened")
	}
	return value
}

// bus answers a read with the bytes 0x81, 0x82 and so on.
type bus struct {
	writes  chan string
	stopped chan error
}

func newBus() bus { return bus{make(chan string, 1000), make(chan error, 64)} }

func (b bus) Read(_ uint64, data []byte) {
	for i := range data {
		data[i] = byte(0x81 + i)
	}
}

func (b bus) Write(address uint64, data []byte) bool {
	b.writes <- fmt.Sprintf("%#x: % x", address, data)
	return address == parkingLot
}

func (b bus) Stopped(err error) { b.stopped <- err }

// guest is a VM with a Mac process of its own.
type guest struct {
	hv.VM
	bus
	t      testing.TB
	mac    *fakeMac
	memory *cow.Memory
}

func newMemory(t testing.TB) *cow.Memory {
	memory := must(cow.NewMemory(cow.MemoryConfig{Size: ramSize, Strategy: cow.Files, Dir: t.TempDir()}))(t)
	t.Cleanup(func() { memory.Close() })
	return memory
}

func boardOf(cpus int, memory *cow.Memory) hv.Board {
	return hv.Board{CPUs: cpus, Memory: memory, RAM: []hv.Region{{Address: ramBase, Size: ramSize}}, Bus: newBus()}
}

func bootOn(mac *fakeMac, board hv.Board) *guest {
	t := mac.t
	vm := must(
		must(open(mac.host()))(t).Boot(board, hv.Entry{PC: entryPoint, Arg: entryArg, CodeSize: 3 * fakePage}),
	)(
		t,
	)
	t.Cleanup(vm.Close)
	check(t, vm.Resume(nil))
	return &guest{vm, board.Bus.(bus), t, mac, board.Memory}
}

func boot(t testing.TB, cpus int) *guest { return bootOn(newFakeMac(t), boardOf(cpus, newMemory(t))) }

func (g *guest) pauseAndSave() []byte {
	check(g.t, g.Pause())
	return must(g.Save())(g.t)
}

// fork leaves both running, with the copy on mac.
func (g *guest) fork(mac *fakeMac) *guest {
	t, state := g.t, g.pauseAndSave()
	memory := must(g.memory.Fork())(t)
	t.Cleanup(func() { memory.Close() })
	check(t, g.Resume(nil))
	h, board := must(open(mac.host()))(t), boardOf(len(g.mac.vm.cpus), memory)
	check(t, h.CheckState(state, board.CPUs))
	vm := must(h.Load(board, state))(t)
	t.Cleanup(vm.Close)
	check(t, vm.Resume(state))
	return &guest{vm, board.Bus.(bus), t, mac, memory}
}

type step = func(*fakeVM, *fakeCPU) *fakeExit

// begin returns once a running vCPU has taken the step as its next instruction.
func (g *guest) begin(cpu int, execute step) *instruction {
	g.t.Helper()
	i := &instruction{execute: execute, done: make(chan struct{})}
	select {
	case g.mac.vm.cpus[cpu].program <- i:
	case <-time.After(testTimeout):
		g.t.Fatalf("CPU %d does not run", cpu)
	}
	return i
}

// do has a vCPU execute an instruction, and returns how many exits that took.
func (g *guest) do(cpu int, execute step) int {
	g.t.Helper()
	i := g.begin(cpu, execute)
	select {
	case <-i.done:
	case err := <-g.stopped:
		g.t.Fatal(err)
	case <-time.After(testTimeout):
		g.t.Fatal("the instruction never completed")
	}
	return i.exits
}

// with has a running vCPU look at or change its own registers.
func (g *guest) with(cpu int, use func(*fakeCPU)) {
	g.t.Helper()
	g.do(cpu, func(_ *fakeVM, c *fakeCPU) *fakeExit {
		use(c)
		return nil
	})
}

func (g *guest) register(cpu, n int) (value uint64) {
	g.t.Helper()
	g.with(cpu, func(c *fakeCPU) { value = c.general[n] })
	return value
}

func trap(syndrome, address uint64) step {
	return func(*fakeVM, *fakeCPU) *fakeExit { return &fakeExit{reason: 1, syndrome: syndrome, address: address} }
}

func hvc(args ...uint64) step {
	return func(_ *fakeVM, c *fakeCPU) *fakeExit {
		copy(c.general[:], args)
		return &fakeExit{reason: 1, syndrome: 0x5a000000, advanced: true}
	}
}

func (g *guest) psci(cpu int, args ...uint64) int64 {
	g.t.Helper()
	g.do(cpu, hvc(args...))
	return int64(g.register(cpu, 0))
}

// storeAs writes a byte of RAM, and faults with the syndrome while the page is protected.
func storeAs(syndrome uint64, address uintptr, value byte) step {
	return func(v *fakeVM, _ *fakeCPU) *fakeExit {
		if !v.writable[address&^(fakePage-1)] {
			return &fakeExit{reason: 1, syndrome: syndrome, address: uint64(address)}
		}
		r := v.mappingOf(address)
		*at[byte](r.host + address - r.guest) = value
		return nil
	}
}

func store(address uintptr, value byte) step { return storeAs(0x9301004f, address, value) }

func (g *guest) load(address uintptr) (value byte) {
	g.t.Helper()
	g.do(0, func(v *fakeVM, _ *fakeCPU) *fakeExit {
		r := v.mappingOf(address)
		value = *at[byte](r.host + address - r.guest)
		return nil
	})
	return value
}
