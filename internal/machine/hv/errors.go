package hv

import "github.com/kosa8-vmm/kosa8/internal/base/fault"

// The ways in which a guest ends itself.
var (
	ErrPoweredOff = fault.New(fault.GuestFailed, "the guest powered off")
	ErrReset      = fault.New(fault.GuestFailed, "the guest rebooted")
)
