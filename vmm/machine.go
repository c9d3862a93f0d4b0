package vmm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/machine/hugepage"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
)

var errClosed = fault.New(fault.WrongState, "the machine is closed")

// Machine is one VM. It is running, paused or ended, and ended is final:
//
//	Boot ──► running ◄──► paused ◄── Checkpoint.Fork
//	            └──► ended ◄──┘
//
// Its methods are safe for concurrent use.
type Machine struct {
	hypervisor hv.Hypervisor
	shape      shape
	memory     *cow.Memory
	pages      *hugepage.Keeper // nil unless memory is in a space
	board      *board
	vm         hv.VM
	console    console
	hot        hv.HotPages // for its forks

	mu     sync.Mutex    // held for each change of state
	paused *machineState // as it was when it stopped; nil while it runs

	disksMu sync.Mutex // changing disks takes mu as well
	disks   []Disk

	life   context.Context // ends, with the reason, before the machine is released
	cancel context.CancelCauseFunc
	done   chan struct{}
	closed sync.Once
}

func newMachine(hypervisor hv.Hypervisor, s shape, port serial.State, memory *cow.Memory, disks []Disk) *Machine {
	m := &Machine{hypervisor: hypervisor, shape: s, memory: memory, disks: disks, done: make(chan struct{})}
	m.life, m.cancel = context.WithCancelCause(context.Background())
	m.pages = hugepage.New(memory.Mapping(), s.Memory)
	interrupt := func(line int) { m.vm.Interrupt(line) }
	m.board = newBoard(s, port, memory, disks, wiring{m.pages, m.console.put, interrupt, m.end})
	return m
}

// Boot starts a machine. It returns as the guest begins to run; a guest that then fails to
// boot ends the machine, and Err has the end of its console.
func Boot(ctx context.Context, config Config) (_ *Machine, err error) {
	defer closeDisksOnError(&err, config.Disks)
	s, err := config.shape()
	if err != nil {
		return nil, err
	}
	image, err := readBootImage(config, s)
	if err != nil {
		return nil, err
	}
	hypervisor, err := openHypervisor(config.Backend)
	if s.Standalone = image.standalone; err == nil && !s.Standalone {
		err = hypervisor.CheckLinux()
	}
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	memory, err := s.newMemory(hypervisor, config.Strategy, config.Dir)
	if err != nil {
		return nil, err
	}
	disks := make([]Disk, len(config.Disks))
	for i, d := range config.Disks {
		disks[i] = s.Disks[i].apply(d)
	}
	m := newMachine(hypervisor, s, serial.State{}, memory, disks)
	m.SetConsole(config.Console)
	if err := m.powerOn(image); err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	go m.watch()
	m.mu.Lock()
	err = m.run(nil)
	m.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (s shape) newMemory(hypervisor hv.Hypervisor, strategy cow.Strategy, dir string) (*cow.Memory, error) {
	return cow.NewMemory(cow.MemoryConfig{Size: s.Memory, Strategy: strategy, Dir: dir, Device: hypervisor.Device()})
}

func (m *Machine) powerOn(image *bootImage) error {
	entry, err := image.load(m.board)
	if err != nil {
		return err
	}
	for _, device := range m.board.virtio {
		if err := device.PowerOn(); err != nil {
			return err
		}
	}
	if err := m.writeGenerationID(); err != nil {
		return err
	}
	m.vm, err = m.hypervisor.Boot(m.board.describe(), entry)
	return err
}

// end records why the machine cannot go on. It waits for nothing, so anything may call it.
func (m *Machine) end(cause error) { m.cancel(m.explain(cause)) }

// explain adds what the console says about a guest's failure.
func (m *Machine) explain(cause error) error {
	const shownLines = 30
	tail := strings.TrimSpace(m.ConsoleTail())
	if tail == "" || fault.CodeOf(cause) != fault.GuestFailed {
		return cause
	}
	if _, reason, found := strings.Cut(tail, "Kernel panic - not syncing: "); found {
		reason, _, _ = strings.Cut(reason, "\n")
		cause = fault.New(fault.GuestFailed, "the guest kernel panicked: %s", termtext.Line(reason))
	}
	lines := strings.Split(tail, "\n")
	lines = lines[max(len(lines)-shownLines, 0):]
	return fmt.Errorf("%w\nits console ended with:\n%s", cause, termtext.Block(strings.Join(lines, "\n")))
}

// watch releases all but the disks when the machine ends.
func (m *Machine) watch() {
	select {
	case <-m.memory.Done():
		m.end(m.memory.Err())
	case <-m.life.Done():
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.board.quiesce()
	m.vm.Close()
	_ = m.memory.Close() // the machine has its error already
	close(m.done)
	// Last, so that whoever finds a connection broken can learn the reason from Err.
	if m.board.vsock != nil {
		m.board.vsock.Disconnect(m.Err())
	}
}

// Done is closed when the machine has ended: it was closed, the host killed it, or the guest
// crashed, rebooted or powered off. It must still be closed.
func (m *Machine) Done() <-chan struct{} { return m.done }

// Err says why the machine has ended, and is nil until then.
func (m *Machine) Err() error { return context.Cause(m.life) }

// Close ends the machine and closes its disks. It returns once its memory is freed.
func (m *Machine) Close() (err error) {
	m.end(errClosed)
	<-m.done
	m.closed.Do(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		err = closeDisks(m.disks)
	})
	return err
}

// Pause stops the guest and its clocks. Pausing a paused machine does nothing.
func (m *Machine) Pause() error { return m.whilePaused(func() error { return nil }) }

// whilePaused pauses the machine, and keeps it from being released during use.
func (m *Machine) whilePaused(use func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := m.Err()
	if err == nil && m.paused == nil {
		err = m.stop()
	}
	if err != nil {
		return err
	}
	return use()
}

// Resume lets the guest run, with its monotonic clock going on from where it stopped.
// Resuming a running machine does nothing.
func (m *Machine) Resume() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.Err(); err != nil || m.paused == nil {
		return err
	}
	return m.run(m.paused.CPU)
}

// stop pauses a running machine and reads its state. Needs mu.
func (m *Machine) stop() error {
	// Devices go first: the guest can run while they finish a slow request, and their last
	// interrupts must land before the interrupt controllers are read.
	m.board.quiesce()
	if err := m.vm.Pause(); err != nil {
		return m.endWith(err)
	}
	cpu, err := m.vm.Save()
	if err != nil {
		return cmp.Or(m.run(nil), err)
	}
	m.paused = &machineState{
		Version: m.shape.version(), Arch: runtime.GOARCH, Backend: m.hypervisor.Name(),
		Shape: m.shape, CPU: cpu, Serial: m.board.serial.Save(),
	}
	for _, device := range m.board.virtio {
		m.paused.Devices = append(m.paused.Devices, device.Save())
	}
	return nil
}

// run starts a stopped machine. Needs mu.
func (m *Machine) run(clocksFrom []byte) error {
	m.paused = nil
	m.pages.Expect()
	m.board.resume()
	if err := m.vm.Resume(clocksFrom); err != nil {
		return m.endWith(err)
	}
	return nil
}

func (m *Machine) endWith(cause error) error {
	m.end(cause)
	return m.Err()
}

// Dial connects to a vsock port of the guest, whose context ID is 3. It returns at once, even
// while the machine is paused, so a refusal shows on the first Read. The connection also has a
// CloseWrite method. It stays with this machine: a fork's guest sees it reset.
func (m *Machine) Dial(ctx context.Context, port uint32) (net.Conn, error) {
	if m.board.vsock == nil {
		return nil, fault.New(fault.Invalid, "a standalone program has no vsock device")
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.pages.Expect()
	return m.board.vsock.Dial(port)
}

// SetNetwork says where the guest's Ethernet frames go; with nil, as in a new fork, they are
// dropped. A frame is valid only during the call, and a pause waits for the call to return.
// TCP and UDP checksums are neither set by the guest nor checked by it. The MTU is 65520.
func (m *Machine) SetNetwork(send func(frame []byte)) {
	if m.board.net != nil {
		m.board.net.SetSend(send)
	}
}

// Deliver queues a copy of an Ethernet frame for the guest. With 8 MiB waiting, it is dropped.
func (m *Machine) Deliver(frame []byte) {
	if m.board.net != nil {
		m.board.net.Deliver(frame)
	}
}

// Memory is the guest's RAM, from its first byte and without holes.
func (m *Machine) Memory() cow.RAM { return m.memory }

// Usage is what one machine's or checkpoint's memory costs the host.
type Usage = cow.MemoryUsage

// Usage measures the machine's memory.
func (m *Machine) Usage() (Usage, error) { return m.memory.Usage() }

// SetExpendable asks a host that runs out of memory to end this machine before others.
// Its checkpoints and forks inherit the setting.
func (m *Machine) SetExpendable(expendable bool) error { return m.memory.SetExpendable(expendable) }

// Checkpoint captures the machine at one instant, and leaves it running or paused as it was.
// If inPause is not nil it is called at that instant, and must not call the machine.
func (m *Machine) Checkpoint(inPause func()) (*Checkpoint, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.Err(); err != nil {
		return nil, err
	}
	defer m.pages.Forking()()
	start, wasRunning := time.Now(), m.paused == nil
	if wasRunning {
		if err := m.stop(); err != nil {
			return nil, err
		}
	}
	saved, err := frozen{m.hypervisor, m.paused, m.memory, m.disks, m.hot}.fork()
	if err == nil && inPause != nil {
		inPause()
	}
	var resumed error
	if wasRunning {
		if hot, ok := m.vm.(hv.Prefaulter); ok && err == nil {
			_ = hot.Prefault() // fails only if the memory is lost, which run reports
		}
		resumed = m.run(nil) // for this machine the time has really passed
	}
	paused := time.Since(start)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(resumed, saved.memory.Err()); err != nil {
		return nil, errors.Join(err, saved.close())
	}
	return &Checkpoint{frozen: saved, paused: paused}, nil
}

// Fork makes count running copies of the machine, all from the same instant.
func (m *Machine) Fork(count int) ([]*Machine, error) {
	if err := checkCount(count); err != nil {
		return nil, err
	}
	checkpoint, err := m.Checkpoint(nil)
	if err != nil {
		return nil, err
	}
	return checkpoint.fanOut(count, true)
}
