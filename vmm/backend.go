package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/worker"
)

// Backend stands for a hypervisor. Packages kvm and hvf each have one.
type Backend = hv.Backend

var openNative = worker.Register(nativeName, func() (hv.Hypervisor, error) { return hv.Open(native) })

func openHypervisor(backend *Backend) (hv.Hypervisor, error) {
	if backend == nil || backend == native {
		return openNative()
	}
	return hv.Open(backend)
}

// Check reports whether this host can run a Linux guest, and if not, why and what to do.
func Check() error { return hv.Check(native) }
