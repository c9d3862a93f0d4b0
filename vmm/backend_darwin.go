package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/hvf"
	"github.com/kosa8-vmm/kosa8/internal/worker"
)

var openHypervisor = worker.Register("hvf", hvf.Open)
