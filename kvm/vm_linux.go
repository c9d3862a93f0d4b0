package kvm

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// vm implements hv.VM.
type vm struct {
	*hypervisor
	board hv.Board
	host  space.Host
	base  uint64 // of the memory, inside host
	fd    space.Int
	vcpus []*vcpu

	stop    chan struct{} // closed to pause; nil while paused
	running sync.WaitGroup

	deviceExits  atomic.Int32
	accelerating sync.WaitGroup

	bellMu sync.Mutex // held from reading a doorbell until the Bus has heard of it
	bells  []doorbell

	irqMu    sync.Mutex // guards the rest
	irqFDs   map[int]*os.File
	inFlight uint64 // lines raised through irqFDs since the last Save
	arch     archVM
}

// setUp appends what an architecture does to a new VM or to its vCPUs.
type setUp func(b *space.Batch, vm space.Result, vcpus []space.Result)

// create makes the VM in one round trip. Memory slots come first, because a slot change waits
// out any grace period that an earlier call has started.
func (h *hypervisor) create(board hv.Board, arch archVM, afterVCPUs setUp) (*vm, error) {
	v := &vm{hypervisor: h, board: board, arch: arch}
	v.host, v.base = space.Locate(board.Memory.Mapping())
	if !v.usesHotPages() {
		v.board.Hot = hv.HotPages{}
	}
	b := new(space.Batch)
	v.unshareHot(b) // while there is no VM to be told of each page
	fd := createVM.on(b, v.host.Device(), space.Int(h.cpu.vmType()))
	for slot, region := range board.RAM {
		v.addSlot(b, fd, slot, 0, region)
	}
	beforeVCPUs(b, fd)
	// While the guest runs, only the kick is unblocked. struct kvm_signal_mask is packed.
	mask := b.Put(le.AppendUint64(le.AppendUint32(nil, 8), ^kickSet))
	fds := make([]space.Result, board.CPUs)
	for i := range fds {
		fds[i] = createVCPU.on(b, fd, space.Int(i))
		setSignalMask.on(b, fds[i], mask)
		v.vcpus = append(v.vcpus, &vcpu{vm: v, thread: v.host.AddThread(b)})
	}
	afterVCPUs(b, fd, fds)
	v.mapHot(b, fds[0])
	if err := v.host.Run(b); err != nil {
		return nil, err
	}
	v.fd = b.Value(fd)
	for i, c := range v.vcpus {
		if err := c.attach(b.Value(fds[i])); err != nil {
			v.Close()
			return nil, err
		}
	}
	return v, nil
}

func (v *vm) addSlot(b *space.Batch, fd space.Arg, slot int, flags uint32, r hv.Region) {
	setMemoryRegion.write(b, fd, pair(uint32(slot), flags), r.Address, uint64(r.Size), v.base+uint64(r.Offset))
}

func (v *vm) Resume(clocksFrom []byte) error {
	if clocksFrom != nil {
		if err := v.setClocks(clocksFrom); err != nil {
			return err
		}
	}
	v.stop = make(chan struct{})
	for _, c := range v.vcpus {
		if err := c.start(v.stop); err != nil {
			return err
		}
	}
	return nil
}

func (v *vm) Pause() error {
	v.stopVCPUs()
	v.bellMu.Lock()
	defer v.bellMu.Unlock()
	for _, bell := range v.bells {
		v.answer(bell)
	}
	var failures []error
	for _, c := range v.vcpus {
		failures = append(failures, c.failure)
	}
	return errors.Join(failures...)
}

func (v *vm) stopVCPUs() {
	if v.stop == nil {
		return
	}
	close(v.stop)
	for _, c := range v.vcpus {
		// The flag is read only on entry, so it must be set before the signal is sent.
		setImmediateExit(c.run, 1)
		c.thread.Kick()
	}
	v.running.Wait()
	v.stop = nil
}

// Close drops our references. The VM itself goes with its host, which pays for the teardown.
func (v *vm) Close() {
	v.stopVCPUs()
	v.accelerating.Wait()
	for _, bell := range v.bells {
		bell.file.Close()
	}
	v.irqMu.Lock()
	for _, file := range v.irqFDs {
		file.Close()
	}
	v.irqFDs = nil
	v.irqMu.Unlock()
	for _, c := range v.vcpus {
		if c.run != nil {
			_ = unix.Munmap(c.run) // our own mapping
		}
	}
}

func (v *vm) Interrupt(line int) {
	v.irqMu.Lock()
	defer v.irqMu.Unlock()
	if !v.arch.admit(line) {
		return
	}
	if file := v.irqFDs[line]; file != nil {
		v.inFlight |= 1 << line
		_, _ = file.Write([]byte{1, 7: 0}) // only a counter at its maximum refuses, and KVM resets it
		return
	}
	b := new(space.Batch)
	v.inject(b, line)
	_ = v.host.Send(b) // fails only when the host has ended, which its owner sees
}

// settleInterrupts appends calls that raise again whatever an irqfd may not have delivered yet:
// KVM can leave that to a worker, and a saved controller must not miss it. Needs irqMu.
func (v *vm) settleInterrupts(b *space.Batch) {
	for _, line := range v.board.Lines {
		if v.inFlight&(1<<line) != 0 && v.arch.admit(line) {
			v.inject(b, line)
		}
	}
	v.inFlight = 0
}
