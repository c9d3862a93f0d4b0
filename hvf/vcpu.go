package hvf

import (
	"cmp"
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// vcpu is one CPU and the thread that it belongs to. Its methods run only on that thread.
type vcpu struct {
	vm    *vm
	index int
	id    uintptr
	jobs  chan func()

	power power         // guarded by vm.powerMu
	woken chan struct{} // holds a token after power has changed, or an interrupt was raised

	last         *exit
	resetControl uint64 // sysControl of a new CPU, whose MMU is off
	timerMasked  bool
	repeated     repeatedFault
	unknown      burst // of exits without a reason
	err          error // the first failed call, which spares each register access its own check
	failure      error // why the last run ended, unless it was paused
}

// addVCPU returns when the vCPU exists, since redistributors are handed out in order of creation.
func (v *vm) addVCPU() error {
	c := &vcpu{vm: v, index: len(v.vcpus), jobs: make(chan func(), 1), woken: make(chan struct{}, 1)}
	created := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with its vCPU
		var err error
		if c.id, c.last, err = v.createVCPU(); err != nil {
			created <- err
			return
		}
		v.vcpus = append(v.vcpus, c)
		c.identify()
		created <- c.takeError()
		for job := range c.jobs {
			job()
		}
	}()
	return <-created
}

func (c *vcpu) identify() {
	const matrixExtension = 0xf << 24
	c.write(setSystemRegister, sysMPIDR, hv.Affinity(c.index))
	// SME's registers cannot be saved, so no guest may find it.
	if features := c.read(getSystemRegister, sysFeatures1); features&matrixExtension != 0 {
		c.write(setSystemRegister, sysFeatures1, features&^matrixExtension)
	}
	c.resetControl = c.read(getSystemRegister, sysControl)
}

func (c *vcpu) note(err error) { c.err = cmp.Or(c.err, err) }

func (c *vcpu) takeError() (err error) {
	err, c.err = c.err, nil
	return err
}

func (c *vcpu) read(kind function, register uint16) uint64 {
	value, err := c.vm.get(kind, c.id, uintptr(register))
	c.note(err)
	return value
}

func (c *vcpu) write(kind function, register uint16, value uint64) {
	c.note(c.vm.call(kind, c.id, uintptr(register), uintptr(value)))
}

func (c *vcpu) readVector(n int) vector {
	value, err := c.vm.getVector(c.id, uintptr(n))
	c.note(err)
	return value
}

func (c *vcpu) writeVector(n int, value vector) { c.note(c.vm.setVector(c.id, uintptr(n), value)) }

// In an instruction, register 31 reads as zero and drops what is written. To the framework it is the PC.
const zeroRegister = 31

func (c *vcpu) operand(n uint16) uint64 {
	if n == zeroRegister {
		return 0
	}
	return c.read(getRegister, n)
}

func (c *vcpu) setOperand(n uint16, value uint64) {
	if n != zeroRegister {
		c.write(setRegister, n, value)
	}
}

func (c *vcpu) skipInstruction() { c.write(setRegister, regPC, c.read(getRegister, regPC)+4) }

// serve runs the guest until stop is closed. It finishes each exit before it looks, so that a
// paused vCPU is always between instructions.
func (c *vcpu) serve(stop <-chan struct{}) error {
	c.repeated = repeatedFault{}
	for c.awaitPower(stop) && c.err == nil {
		if c.run(); c.err == nil && c.handleExit() {
			<-stop
		}
	}
	return c.takeError()
}
