package worker

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

var (
	openToy    = Register("toy", func() (hv.Hypervisor, error) { return toy{}, nil })
	openBroken = Register("broken", func() (hv.Hypervisor, error) {
		if os.Args[0] == processName {
			return nil, fault.New(fault.Unavailable, "no entitlement")
		}
		return toy{}, nil
	})
)

// toy is a back end that finds dirty pages as Hypervisor.framework's does. On each Resume its
// guest reads a byte from the bus, stores it at its entry point, and writes its pid to the bus.
// Its state is the lines that were raised.
type toy struct{ hv.Hypervisor }

const (
	crashLine = 99
	toySize   = 8 << 20
)

type toyVM struct {
	bus   hv.Bus
	view  *filemem.View
	at    int64
	lines []byte
	ran   chan struct{}
}

func (toy) Device() *os.File { return nil }

func (toy) Boot(board hv.Board, entry hv.Entry) (hv.VM, error) {
	view, err := filemem.Of(board.Memory.Mapping()).View()
	if err != nil {
		return nil, err
	}
	v := &toyVM{bus: board.Bus, view: view, at: int64(entry.PC)}
	return v, view.Attach(v)
}

func (toy) Load(_ hv.Board, state []byte) (hv.VM, error) {
	return nil, fault.New(fault.Incompatible, "cannot load %q", state)
}

func (v *toyVM) Resume([]byte) error {
	v.ran = make(chan struct{})
	go func() {
		defer close(v.ran)
		v.view.MarkDirty(v.at)
		v.bus.Read(hv.PortBase+1, v.view.Bytes()[v.at:][:1])
		if !v.bus.Write(hv.PortBase+2, le.AppendUint64(nil, uint64(os.Getpid()))) {
			v.bus.Stopped(fault.New(fault.GuestFailed, "not parked"))
		}
	}()
	return nil
}

func (v *toyVM) Interrupt(line int) {
	if line == crashLine {
		panic("the toy broke")
	}
	v.lines = append(v.lines, byte(line))
}

func (v *toyVM) Pause() error                 { <-v.ran; return nil }
func (v *toyVM) Save() ([]byte, error)        { return v.lines, nil }
func (v *toyVM) Close()                       {}
func (v *toyVM) Map([]filemem.Extent) error   { return nil }
func (v *toyVM) Unmap([]filemem.Extent) error { return nil }

// machine is the caller's side of a toy, and its bus.
type machine struct {
	hv.VM
	memory  *cow.Memory
	input   byte
	onWrite func() (park bool)
	pids    chan int
	stopped chan error
}

func (m *machine) Read(_ uint64, data []byte) { data[0] = m.input }
func (m *machine) Stopped(err error)          { m.stopped <- err }

func (m *machine) Write(_ uint64, data []byte) bool {
	m.pids <- int(le.Uint64(data))
	return m.onWrite == nil || m.onWrite()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func newMemory(t *testing.T) *cow.Memory {
	memory := must(cow.NewMemory(cow.MemoryConfig{Size: toySize, Strategy: cow.Workers, Dir: t.TempDir()}))(t)
	t.Cleanup(func() { memory.Close() })
	return memory
}

func boot(t *testing.T, memory *cow.Memory, at int64) *machine {
	t.Helper()
	m := &machine{memory: memory, pids: make(chan int, 1), stopped: make(chan error, 1)}
	m.VM = must(must(openToy())(t).Boot(hv.Board{CPUs: 1, Memory: memory, Bus: m}, hv.Entry{PC: uint64(at)}))(t)
	t.Cleanup(m.close)
	return m
}

func (m *machine) close() {
	m.Close()
	m.memory.Close()
}

// run has the guest store a value, and returns its pid.
func (m *machine) run(t *testing.T, value byte) int {
	t.Helper()
	m.input = value
	check(t, m.Resume(nil))
	check(t, m.Pause())
	return <-m.pids
}

func expect(t *testing.T, memory *cow.Memory, offset int64, want ...byte) {
	t.Helper()
	got := make([]byte, len(want))
	if must(memory.ReadAt(got, offset))(t); !bytes.Equal(got, want) {
		t.Fatalf("at %#x: got %.20x, want %.20x", offset, got, want)
	}
}

// spares waits until the pool has stopped filling, and returns its spares' pids.
func spares(t *testing.T) (pids []int) {
	w := must(openToy())(t).(hypervisor).workers
	w.mu.Lock()
	defer w.mu.Unlock()
	if filling := w.filling; filling != nil {
		w.mu.Unlock()
		<-filling
		w.mu.Lock()
	}
	for _, p := range w.spares {
		pids = append(pids, p.command.Process.Pid)
	}
	return pids
}

func TestEachVMHasItsOwnProcessAndMemory(t *testing.T) {
	defer func(usual int64) { filemem.PageSize = usual }(filemem.PageSize)
	for _, filemem.PageSize = range []int64{filemem.PageSize, 16 << 10} {
		memory := newMemory(t)
		must(memory.WriteAt([]byte{7}, 1<<20))(t)
		parent := boot(t, memory, 0)
		pids := []int{os.Getpid(), parent.run(t, 1)}
		must(memory.WriteAt([]byte{8}, 2<<20))(t)
		child := boot(t, must(memory.Fork())(t), 1)
		pids = append(pids, child.run(t, 2))
		parent.run(t, 3)
		grandchild := must(child.memory.Fork())(t)
		child.close()

		expect(t, memory, 0, 3, 0)
		expect(t, grandchild, 0, 1, 2)
		expect(t, grandchild, 1<<20, 7)
		expect(t, grandchild, 2<<20, 8)
		if extents := must(grandchild.Extents())(t); len(extents) != 3 || extents[0].Length != filemem.PageSize {
			t.Errorf("three pages were written, but the extents are %v", extents)
		}
		if slices.Sort(pids); len(slices.Compact(pids)) != 3 {
			t.Errorf("the pids are %v", pids)
		}
		check(t, grandchild.Close())
	}
}

func TestLargeAndScatteredTransfersArriveWhole(t *testing.T) {
	m := boot(t, newMemory(t), 0)
	extents := []cow.Extent{{Offset: 4 << 20, Length: 3*partBytes + 5}, {Offset: 9}}
	for i := range int64(2 * partExtents) {
		extents = append(extents, cow.Extent{Offset: 7 * i, Length: 3})
	}
	data := make([]byte, 3*partBytes+5+6*partExtents-1) // ends inside the last extent
	for i := range data {
		data[i] = byte(1 + i%251)
	}
	check(t, m.memory.Scatter(data, extents))
	stored := must(m.memory.Fork())(t)
	defer stored.Close()
	for _, memory := range []*cow.Memory{m.memory, stored} {
		got := make([]byte, len(data))
		if check(t, memory.Gather(got, extents)); !bytes.Equal(got, data) {
			t.Error("the bytes changed")
		}
		expect(t, memory, extents[len(extents)-1].Offset+1, data[len(data)-1], 0)
	}
}

func TestBusMayUseMemoryAndInterruptsDuringAPause(t *testing.T) {
	const count = 5000 // more than a socket holds
	m := boot(t, newMemory(t), 0)
	m.onWrite = func() bool {
		for i := range count {
			m.Interrupt(i % 50)
		}
		_, err := m.memory.WriteAt([]byte{5}, 1)
		return err == nil
	}
	m.run(t, 4)
	expect(t, m.memory, 0, 4, 5)
	if lines := must(m.Save())(t); len(lines) != count || lines[count-1] != 49 {
		t.Errorf("Save saw %d of %d interrupts", len(lines), count)
	}
}

func TestErrorsKeepTheirCodeAndText(t *testing.T) {
	m := boot(t, newMemory(t), 0)
	m.onWrite = func() bool { return false }
	m.run(t, 1)
	_, loading := must(openToy())(t).Load(hv.Board{Memory: newMemory(t)}, []byte("this"))
	_, opening := must(openBroken())(t).Boot(hv.Board{Memory: newMemory(t)}, hv.Entry{})
	_, sharing := must(openToy())(t).Boot(hv.Board{Memory: m.memory}, hv.Entry{})
	for want, err := range map[string]error{
		"guest_failed: not parked": <-m.stopped, `incompatible: cannot load "this"`: loading,
		"unavailable: no entitlement": opening, "wrong_state: the memory already belongs to a VM": sharing,
	} {
		if got := fmt.Sprint(fault.CodeOf(err), ": ", err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	check(t, m.memory.Err())
}

func TestDeadWorkerEndsOnlyItsMachine(t *testing.T) {
	parent := boot(t, newMemory(t), 0)
	parent.run(t, 1)
	for reason, kill := range map[string]func(*machine){
		"was killed":    func(m *machine) { check(t, syscall.Kill(m.run(t, 2), syscall.SIGKILL)) },
		"the toy broke": func(m *machine) { m.Interrupt(crashLine) },
	} {
		child := boot(t, must(parent.memory.Fork())(t), 0)
		kill(child)
		<-child.memory.Done()
		_, forking := child.memory.Fork()
		for _, err := range []error{child.memory.Err(), child.Resume(nil), forking} {
			if fault.CodeOf(err) != fault.GuestFailed || !strings.Contains(err.Error(), reason) {
				t.Errorf("want %q, got %v", reason, err)
			}
		}
		expect(t, parent.memory, 0, 1)
	}
	parent.run(t, 3)
	expect(t, parent.memory, 0, 3)
}

func TestSparesAreUsedAndGoWithTheLastMachine(t *testing.T) {
	descriptors := func() int { return len(must(os.ReadDir("/dev/fd"))(t)) }
	boot(t, newMemory(t), 0).close() // Go's poller opens its own on first use
	before := descriptors()
	parent := boot(t, newMemory(t), 0)
	pids := []int{parent.run(t, 1)}
	ahead := spares(t)
	child := boot(t, must(parent.memory.Fork())(t), 0)
	if pid := child.run(t, 2); len(ahead) != spareCount || !slices.Contains(ahead, pid) {
		t.Errorf("the child runs in %d, and the spares were %v", pid, ahead)
	}
	pids = slices.Concat(pids, ahead, spares(t))
	child.close()
	parent.close()
	for _, pid := range pids {
		if err := syscall.Kill(pid, 0); !errors.Is(err, syscall.ESRCH) {
			t.Errorf("process %d is left: %v", pid, err)
		}
	}
	if after := descriptors(); after != before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}

func TestDeadSpareIsPassedOver(t *testing.T) {
	parent := boot(t, newMemory(t), 0)
	parent.run(t, 1)
	for _, pid := range spares(t) {
		check(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	boot(t, must(parent.memory.Fork())(t), 0).run(t, 2)
}

func TestWorkersDieWithAKilledCaller(t *testing.T) {
	const variable = "KOSA8_TEST_CALLER"
	if os.Getenv(variable) != "" {
		m := boot(t, must(cow.NewMemory(cow.MemoryConfig{Size: toySize, Strategy: cow.Workers}))(t), 0)
		m.onWrite = func() bool { // one worker is waiting for the bus, and the spares are idle
			fmt.Println("ready")
			time.Sleep(time.Hour)
			return true
		}
		must(openToy())(t).(hypervisor).workers.refill()
		spares(t)
		m.run(t, 1)
	}
	// Every worker inherits this pipe, so it closes when the last of them is gone.
	alive, held, err := os.Pipe()
	check(t, err)
	defer alive.Close()
	caller := exec.Command(os.Args[0], "-test.run=^TestWorkersDieWithAKilledCaller$")
	caller.Env, caller.ExtraFiles = append(os.Environ(), variable+"=1"), append(make([]*os.File, 40), held)
	output := must(caller.StdoutPipe())(t)
	check(t, caller.Start())
	held.Close()
	line, _ := bufio.NewReader(output).ReadString('\n')
	check(t, caller.Process.Kill())
	if err := caller.Wait(); err == nil || line != "ready\n" {
		t.Fatalf("the caller said %q and ended with %v", line, err)
	}
	check(t, alive.SetReadDeadline(time.Now().Add(time.Minute)))
	if _, err := alive.Read([]byte{0}); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("a worker outlived its caller")
	}
}

func FuzzMessage(f *testing.F) {
	for _, m := range []message{
		{op: opRead, words: []uint64{1, 4}}, {op: opWrite, words: []uint64{1}, data: make([]byte, 8)},
		errorMessage(opStopped, errClosed),
	} {
		f.Add(append(m.appendHead(nil), m.data...))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		buffer := make([]byte, maxAccess)
		m, files, err := readMessage(bytes.NewReader(input), buffer)
		if err != nil {
			return
		}
		m.files = make([]*os.File, files)
		if again := append(m.appendHead(nil), m.data...); !bytes.HasPrefix(input, again) {
			t.Fatalf("%x was read as %x", input, again)
		}
		if reply, err := (&job{bus: deafBus{}}).answer(m, buffer); err == nil && len(reply.data) > maxAccess {
			t.Fatalf("the reply has %d bytes", len(reply.data))
		}
	})
}

type deafBus struct{}

func (deafBus) Read(uint64, []byte)       {}
func (deafBus) Write(uint64, []byte) bool { return false }
func (deafBus) Stopped(error)             {}
