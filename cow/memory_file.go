package cow

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// fileMemory is a private mapping of files that never change.
type fileMemory struct{ memory *filemem.Memory }

func newFileMemory(config MemoryConfig) (memoryBacking, error) {
	memory, err := filemem.New(config.Size, config.Dir, config.Device)
	return fileMemory{memory}, err
}

func fileExtents(extents []Extent) []filemem.Extent {
	converted := make([]filemem.Extent, len(extents))
	for i, e := range extents {
		converted[i] = filemem.Extent(e)
	}
	return converted
}

func (m fileMemory) fork() (memoryBacking, error) {
	child, err := m.memory.Fork()
	return fileMemory{child}, err
}

func (m fileMemory) gather(data []byte, from []Extent) error {
	return m.memory.Gather(data, fileExtents(from))
}

func (m fileMemory) scatter(data []byte, to []Extent) error {
	return m.memory.Scatter(data, fileExtents(to))
}

func (m fileMemory) peek(data []byte, offset int64) error {
	return m.gather(data, []Extent{{offset, int64(len(data))}})
}

func (m fileMemory) extents() (converted []Extent, err error) {
	found, err := m.memory.Extents()
	for _, e := range found {
		converted = append(converted, Extent(e))
	}
	return converted, err
}

func (m fileMemory) usage() (u MemoryUsage, err error) {
	u.Private, u.Shared, u.Proportional, err = m.memory.Usage()
	return u, err
}

func (m fileMemory) setExpendable(expendable bool) error { return m.memory.SetExpendable(expendable) }
func (m fileMemory) mapping() space.Mapping              { return space.OwnedBy(m.memory) }
func (m fileMemory) done() <-chan struct{}               { return m.memory.Done() }
func (m fileMemory) err() error                          { return m.memory.Err() }

func (m fileMemory) close() error {
	m.memory.Close()
	return nil
}
