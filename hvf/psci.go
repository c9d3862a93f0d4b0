package hvf

import "github.com/kosa8-vmm/kosa8/internal/machine/hv"

// The functions of PSCI 1.0 (Arm DEN 0022). Those that take addresses also exist with psciWide set.
const (
	psciVersion      = 0x84000000
	psciSuspend      = 0x84000001
	psciOff          = 0x84000002
	psciOn           = 0x84000003
	psciAffinityInfo = 0x84000004
	psciMigrateType  = 0x84000006
	psciSystemOff    = 0x84000008
	psciSystemReset  = 0x84000009
	psciFeatures     = 0x8400000a
	psciWide         = 0x40000000
)

const (
	psciSuccess        = 0
	psciNotSupported   = -1
	psciInvalid        = -2
	psciAlreadyOn      = -4
	psciOnPending      = -5
	psciVersion1       = 1 << 16
	psciNeedsNoMigrate = 2
)

// A vCPU is off until another makes it pending. Its own thread then turns it on, and later off.
type powerState int

const (
	powerOff powerState = iota
	powerPending
	powerOn
)

type power struct {
	state          powerState
	entry, context uint64 // where a pending CPU starts, and its X0
}

// psciFunction gives the 32-bit name of a function that we implement, or else 0.
func psciFunction(id uint32) uint32 {
	switch id {
	case psciSuspend | psciWide, psciOn | psciWide, psciAffinityInfo | psciWide:
		return id &^ psciWide
	case psciVersion, psciSuspend, psciOff, psciOn, psciAffinityInfo, psciMigrateType,
		psciSystemOff, psciSystemReset, psciFeatures:
		return id
	}
	return 0
}

func (c *vcpu) callFirmware() {
	id := uint32(c.operand(0))
	arg := func(n uint16) uint64 {
		if id&psciWide == 0 {
			return uint64(uint32(c.operand(n)))
		}
		return c.operand(n)
	}
	result := int64(psciSuccess)
	switch psciFunction(id) {
	case psciVersion:
		result = psciVersion1
	case psciSuspend: // a wake-up may come at any time, so also at once
	case psciOff:
		c.setPower(powerOff)
	case psciOn:
		result = c.vm.turnOn(arg(1), arg(2), arg(3))
	case psciAffinityInfo:
		result = c.vm.affinityInfo(arg(1), arg(2))
	case psciMigrateType:
		result = psciNeedsNoMigrate
	case psciSystemOff:
		c.note(hv.ErrPoweredOff)
	case psciSystemReset:
		c.note(hv.ErrReset)
	case psciFeatures:
		if psciFunction(uint32(arg(1))) == 0 {
			result = psciNotSupported
		}
	default:
		result = psciNotSupported
	}
	c.setOperand(0, uint64(result))
}

func (v *vm) withAffinity(affinity uint64) *vcpu {
	for _, c := range v.vcpus {
		if hv.Affinity(c.index) == affinity {
			return c
		}
	}
	return nil
}

func (v *vm) turnOn(affinity, entry, context uint64) int64 {
	v.powerMu.Lock()
	defer v.powerMu.Unlock()
	target := v.withAffinity(affinity)
	switch {
	case target == nil:
		return psciInvalid
	case target.power.state == powerOn:
		return psciAlreadyOn
	case target.power.state == powerPending:
		return psciOnPending
	}
	target.power = power{powerPending, entry, context}
	target.wake()
	return psciSuccess
}

func (v *vm) affinityInfo(affinity, level uint64) int64 {
	v.powerMu.Lock()
	defer v.powerMu.Unlock()
	target := v.withAffinity(affinity)
	if target == nil || level != 0 {
		return psciInvalid
	}
	return [...]int64{powerOn: 0, powerOff: 1, powerPending: 2}[target.power.state]
}

func (c *vcpu) setPower(state powerState) {
	c.vm.powerMu.Lock()
	defer c.vm.powerMu.Unlock()
	c.power.state = state
}

// settlePower starts a pending vCPU, and reports whether it is on.
func (c *vcpu) settlePower() bool {
	c.vm.powerMu.Lock()
	defer c.vm.powerMu.Unlock()
	if c.power.state == powerPending {
		c.write(setSystemRegister, sysControl, c.resetControl)
		c.write(setRegister, regCPSR, hv.StartPSTATE)
		c.write(setRegister, regPC, c.power.entry)
		c.write(setRegister, 0, c.power.context)
		c.power.state = powerOn
	}
	return c.power.state == powerOn
}

// awaitPower returns true when the vCPU may run, and false when it must stop.
func (c *vcpu) awaitPower(stop <-chan struct{}) bool {
	for c.err == nil && !c.settlePower() {
		select {
		case <-c.woken:
		case <-stop:
			return false
		}
	}
	select {
	case <-stop:
		return false
	default:
		return true
	}
}
