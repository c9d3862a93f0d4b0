package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/kvm"
	"github.com/kosa8-vmm/kosa8/internal/worker"
)

var openHypervisor = worker.Register("kvm", kvm.Open)
