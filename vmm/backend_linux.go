package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/worker"
	"github.com/kosa8-vmm/kosa8/kvm"
)

var openHypervisor = worker.Register("kvm", kvm.Open)
