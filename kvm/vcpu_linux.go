package kvm

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

const kickSet = uint64(1) << (space.KickSignal - 1)

// maxRefusals bounds EAGAIN in a row. A CPU that waits to be started gives it now and then, and since Linux 6.13 so
// does every run at a limit on processes.
const maxRefusals = 1000

type vcpu struct {
	vm      *vm
	fd      space.Int
	thread  space.Thread
	run     []byte // struct kvm_run
	failure error  // why the last run ended, unless it was paused

	enter, drainAndEnter entry
}

// entry is a batch that ends in KVM_RUN.
type entry struct {
	space.Batch
	run space.Result
}

func (c *vcpu) attach(fd space.Int) error {
	c.fd = fd
	c.enter.run = runVCPU.try(&c.enter.Batch, fd, space.Int(0))
	b := &c.drainAndEnter.Batch
	b.Try("drain the kick", unix.SYS_RT_SIGTIMEDWAIT, b.Words(kickSet), space.Int(0), b.Words(0, 0), space.Int(8))
	c.drainAndEnter.run = runVCPU.try(b, fd, space.Int(0))

	own, err := c.vm.host.Take(fd)
	if err != nil {
		return err
	}
	defer unix.Close(own)
	if c.run, err = unix.Mmap(own, 0, c.vm.runSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return fmt.Errorf("map a vCPU: %w", err)
	}
	return nil
}

// start enters the guest without waiting for a goroutine to be scheduled.
func (c *vcpu) start(stop <-chan struct{}) error {
	setImmediateExit(c.run, 0)
	if err := c.thread.Start(&c.drainAndEnter.Batch); err != nil {
		return err
	}
	c.vm.running.Go(func() {
		if c.failure = c.serve(stop); c.failure != nil {
			c.vm.board.Bus.Stopped(c.failure)
		}
	})
	return nil
}

// serve handles exits until stop is closed. After an exit the instruction is half done, so it
// returns only from a KVM_RUN that was interrupted, which finishes the instruction first.
func (c *vcpu) serve(stop <-chan struct{}) (failure error) {
	defer fault.Recover(func(panicked error) { failure = panicked })
	for next, refusals := &c.drainAndEnter, 0; ; {
		if err := c.thread.Wait(&next.Batch); err != nil {
			return err
		}
		err := next.Err(next.run)
		if refusals++; !errors.Is(err, unix.EAGAIN) {
			refusals = 0
		}
		switch {
		case refusals > maxRefusals:
			return fault.New(fault.Exhausted, "%w: KVM cannot start its task for the machine; "+
				"raise the limit on processes (ulimit -u, or the cgroup's pids.max)", err)
		case errors.Is(err, unix.EINTR), errors.Is(err, unix.EAGAIN):
			select {
			case <-stop:
				return nil
			default:
				next = &c.drainAndEnter
			}
		case err != nil:
			return fault.New(fault.GuestFailed, "%w", err)
		default:
			park, err := c.handleExit()
			if err != nil {
				return err
			}
			if park {
				<-stop
				setImmediateExit(c.run, 1)
			}
			next = &c.enter
		}
		if err := c.thread.Start(&next.Batch); err != nil {
			return err
		}
	}
}

func (c *vcpu) handleExit() (park bool, err error) {
	exit := c.run[runExit:]
	switch reason := le.Uint32(c.run[runExitReason:]); reason {
	case exitMMIO:
		address, data, isWrite := le.Uint64(exit), exit[8:][:min(le.Uint32(exit[16:]), 8)], exit[20] != 0
		if c.vm.controllerAccess(address, data, isWrite) {
			return false, nil
		}
		c.vm.countDeviceExit()
		return c.access(address, data, isWrite), nil
	case exitIO:
		isWrite, size, port := exit[0] != 0, uint64(exit[1]), uint64(le.Uint16(exit[2:]))
		count, offset := uint64(le.Uint32(exit[4:])), le.Uint64(exit[8:])
		if limit := uint64(len(c.run)); offset > limit || size*count > limit-offset {
			return false, fault.New(fault.GuestFailed, "KVM reported a port access outside its buffer")
		}
		for i := range count {
			park = c.access(hv.PortBase+port, c.run[offset+i*size:][:size], isWrite) || park
		}
		return park, nil
	case exitShutdown, exitSystemEvent:
		if reason == exitSystemEvent && le.Uint32(exit) == eventShutdown {
			return false, hv.ErrPoweredOff
		}
		return false, hv.ErrReset
	default:
		return false, fault.New(fault.GuestFailed, "KVM stopped a vCPU with exit reason %d (detail %#x)",
			reason, le.Uint64(exit))
	}
}

func (c *vcpu) access(address uint64, data []byte, isWrite bool) (park bool) {
	if isWrite {
		return c.vm.board.Bus.Write(address, data)
	}
	c.vm.board.Bus.Read(address, data)
	return false
}
