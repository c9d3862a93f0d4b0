package hvf

import (
	"cmp"
	"errors"
	"math/bits"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// vm implements hv.VM.
type vm struct {
	*hypervisor
	bus   hv.Bus
	ram   *ram // nil if it will never run
	vcpus []*vcpu

	timerOffset uint64 // the host's counter less the guest's

	stop    chan struct{} // closed to pause; nil while paused
	running sync.WaitGroup

	powerMu sync.Mutex // guards each vCPU's power

	openMu sync.RWMutex // held for reading by Interrupt
	closed bool
}

// create makes a VM in the order that the framework demands: itself, the GIC, RAM, the vCPUs.
// A board without memory gives a VM that can only be loaded.
func (h *hypervisor) create(board hv.Board, fill func(*vm) error) (hv.VM, error) {
	if board.CPUs > h.maxVCPUs {
		return nil, fault.New(fault.Invalid, "this Mac can give a machine at most %d CPUs", h.maxVCPUs)
	}
	if !h.inUse.CompareAndSwap(false, true) {
		return nil, fault.New(fault.Exhausted, "macOS allows one VM in a process; use the memory strategy \"worker\"")
	}
	if err := h.createVM(board.RAM); err != nil {
		h.inUse.Store(false)
		return nil, err
	}
	v := &vm{hypervisor: h, bus: board.Bus}
	err := h.createGIC()
	if err == nil && board.Memory != nil {
		v.ram, err = attachRAM(&h.framework, board)
	}
	for i := 0; err == nil && i < board.CPUs; i++ {
		err = v.addVCPU()
	}
	if err == nil {
		err = v.checkRedistributors()
	}
	if err == nil {
		err = fill(v)
	}
	if err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

func (h *hypervisor) createVM(regions []hv.Region) error {
	needed := 0
	for _, r := range regions {
		needed = max(needed, bits.Len64(r.Address+uint64(r.Size)-1))
	}
	if needed <= defaultAddressBits {
		return h.call(vmCreate, 0)
	}
	limit, err := h.get(vmMaxAddressBits)
	if err != nil {
		return err
	}
	if uint64(needed) > limit {
		return fault.New(fault.Invalid, "this Mac can give a machine at most %d GiB of memory",
			(1<<limit-regions[0].Address)>>30)
	}
	return h.withObject(vmConfigCreate, func(config uintptr) error {
		if err := h.call(vmConfigSetAddressBits, config, uintptr(limit)); err != nil {
			return err
		}
		return h.call(vmCreate, config)
	})
}

// withObject lends use one of the framework's objects.
func (h *hypervisor) withObject(create function, use func(object uintptr) error) error {
	object := h.value(create)
	if object == 0 {
		return errors.New(functionNames[create] + " failed")
	}
	defer h.value(release, object)
	return use(object)
}

func (h *hypervisor) Boot(board hv.Board, entry hv.Entry) (hv.VM, error) {
	return h.create(board, func(v *vm) error {
		v.ram.publishCode(entry)
		v.vcpus[0].power = power{state: powerPending, entry: entry.PC, context: entry.Arg}
		return v.setCounter(0)
	})
}

// onEach runs job on every vCPU's own thread, all at once. The VM must be paused.
func (v *vm) onEach(job func(*vcpu)) error {
	results := make(chan error, len(v.vcpus))
	for _, c := range v.vcpus {
		c.jobs <- func() {
			job(c)
			results <- c.takeError()
		}
	}
	var first error
	for range v.vcpus {
		first = cmp.Or(first, <-results)
	}
	return first
}

func (v *vm) counter() uint64 { return uint64(v.value(absoluteTime)) - v.timerOffset }

// setCounter gives every vCPU the same offset, or the guest's clock would differ between them.
func (v *vm) setCounter(ticks uint64) error {
	v.timerOffset = uint64(v.value(absoluteTime)) - ticks
	return v.onEach(func(c *vcpu) { c.note(v.call(setTimerOffset, c.id, uintptr(v.timerOffset))) })
}

func (v *vm) Resume(clocksFrom []byte) error {
	if clocksFrom != nil {
		header, _, err := decodeHeader(clocksFrom)
		if err != nil {
			return err
		}
		if err := v.setCounter(header.Counter); err != nil {
			return err
		}
	}
	stop := make(chan struct{})
	v.stop = stop
	v.running.Add(len(v.vcpus))
	for _, c := range v.vcpus {
		c.jobs <- func() {
			defer v.running.Done()
			if c.failure = c.serve(stop); c.failure != nil {
				v.bus.Stopped(c.failure)
			}
		}
	}
	return nil
}

func (v *vm) Pause() error {
	if v.stop == nil {
		return nil
	}
	// A kick that races with another exit can be lost, so each vCPU looks at stop before it runs.
	select {
	case <-v.stop: // by a Pause that failed
	default:
		close(v.stop)
	}
	ids := make([]uintptr, len(v.vcpus))
	for i, c := range v.vcpus {
		ids[i] = c.id
	}
	if err := v.kick(ids); err != nil {
		return err
	}
	v.running.Wait()
	v.stop = nil
	var failures []error
	for _, c := range v.vcpus {
		failures = append(failures, c.failure)
	}
	return errors.Join(failures...)
}

// Close has nobody to report a failure to. After one, the next VM's creation fails.
func (v *vm) Close() {
	if _ = v.Pause(); v.stop != nil {
		return // a vCPU cannot be stopped, so nothing can be taken from under it
	}
	v.openMu.Lock()
	defer v.openMu.Unlock()
	if v.closed {
		return
	}
	v.closed = true
	_ = v.onEach(func(c *vcpu) { c.note(v.call(vcpuDestroy, c.id)) })
	for _, c := range v.vcpus {
		close(c.jobs)
	}
	if v.ram != nil {
		v.ram.detach()
	}
	_ = v.call(vmDestroy)
	v.inUse.Store(false)
}
