//go:build !linux

package cow

import "github.com/kosa8-vmm/kosa8/internal/base/fault"

func newSpaceMemory(MemoryConfig) (memoryBacking, error) {
	return nil, fault.New(fault.Unavailable, "the %q memory strategy needs Linux", Spaces)
}
