//go:build !linux

package kvm

import (
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

func openHost() (hv.Hypervisor, error) {
	return nil, fault.New(fault.Unavailable, "KVM is part of Linux, and this is %s", runtime.GOOS)
}
