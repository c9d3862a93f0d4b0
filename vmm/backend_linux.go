package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/hv"
	"github.com/kosa8-vmm/kosa8/kvm"
)

func openHypervisor() (hv.Hypervisor, error) { return kvm.Open() }
