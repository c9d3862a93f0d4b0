package vmm

import (
	"github.com/kosa8-vmm/kosa8/hvf"
	"github.com/kosa8-vmm/kosa8/internal/machine/worker"
)

var openHypervisor = worker.Register("hvf", hvf.Open)
