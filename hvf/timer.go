package hvf

import "time"

// With its own GIC, the framework should deliver the timer and let an idle vCPU sleep in its run. Its documents do
// not promise that, so this file does both for a framework that exits instead.

// lookInterval is how soon a timer that was served is unmasked, and an idle guest sees another CPU's interrupt.
const lookInterval = time.Millisecond

// raiseTimer passes on a timer that the framework has reported, and masked.
func (c *vcpu) raiseTimer() {
	const setPending, virtualTimer = 0x10200, 27 // GICR_ISPENDR0, and the timer's interrupt
	c.timerMasked = true
	c.note(c.vm.call(gicSetRedistributor, c.id, setPending, 1<<virtualTimer))
}

// run enters the guest. One that serves a masked timer causes no exit by that, so it is fetched out to see.
func (c *vcpu) run() {
	const controlBits, enabledAndFired = 7, 5
	switch {
	case !c.timerMasked:
	case c.read(getSystemRegister, sysTimerControl)&controlBits != enabledAndFired:
		c.timerMasked = false
		c.note(c.vm.call(setTimerMask, c.id, 0))
	default:
		c.raiseTimer() // it may have been served, and have fired again
		defer time.AfterFunc(lookInterval, c.fetchOut).Stop()
	}
	c.note(c.vm.call(vcpuRun, c.id))
}

func (c *vcpu) fetchOut() {
	c.vm.openMu.RLock()
	defer c.vm.openMu.RUnlock()
	if !c.vm.closed {
		_ = c.vm.kick([]uintptr{c.id}) // a vCPU that cannot be kicked fails its next pause
	}
}

// nap keeps an idle guest from spinning.
func (c *vcpu) nap() {
	select {
	case <-c.woken:
	case <-time.After(lookInterval):
	}
}

func (c *vcpu) wake() {
	select {
	case c.woken <- struct{}{}:
	default:
	}
}
