package hvf

import (
	"cmp"
	"fmt"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// The framework holds the whole GICv3.

const maxGICState = 4 << 20

func (h *hypervisor) createGIC() error {
	size, err := h.get(gicRedistributorsSize)
	if err != nil {
		return err
	}
	if size > hv.GICRedistributorsRoom {
		return fault.New(fault.Incompatible, "the interrupt controller of macOS %s takes %d MiB, "+
			"which the machine has no room for; upgrade kosa8", h.version, size>>20)
	}
	return h.withObject(gicConfigCreate, func(config uintptr) error {
		err := cmp.Or(h.call(gicConfigSetDistributor, config, hv.GICDistributor),
			h.call(gicConfigSetRedistributors, config, hv.GICRedistributors))
		if err != nil {
			return err
		}
		return h.call(gicCreate, config)
	})
}

// checkRedistributors makes sure that the device tree is true. If it were not, the guest would hang without a word.
func (v *vm) checkRedistributors() error {
	return v.onEach(func(c *vcpu) {
		address, err := v.get(gicRedistributorOf, c.id)
		c.note(err)
		if want := uint64(hv.GICRedistributors + c.index*hv.GICRedistributorSize); address != want {
			c.note(fault.New(fault.Incompatible, "macOS %s put the redistributor of CPU %d at %#x, "+
				"not %#x; upgrade kosa8", v.version, c.index, address, want))
		}
	})
}

// Interrupt lowers the line again, since it would stay pending while the guest has it set up as a level.
func (v *vm) Interrupt(line int) {
	var err error
	v.openMu.RLock()
	if id := uintptr(hv.GICFirstShared + line); !v.closed {
		err = cmp.Or(v.call(gicSetLine, id, 1), v.call(gicSetLine, id, 0))
		for _, c := range v.vcpus {
			c.wake()
		}
	}
	v.openMu.RUnlock()
	if err != nil {
		v.bus.Stopped(err)
	}
}

// saveGIC takes the framework's own image. Reading registers is quicker, but misses an interrupt
// that is on its way to a vCPU.
func (v *vm) saveGIC() (image []byte, err error) {
	err = v.withObject(gicStateCreate, func(object uintptr) error {
		size, err := v.get(gicStateSize, object)
		if err != nil {
			return err
		}
		if size > maxGICState {
			return fmt.Errorf("the interrupt controller's state has %d bytes", size)
		}
		image = make([]byte, size)
		return v.readGICState(object, image)
	})
	return image, err
}
