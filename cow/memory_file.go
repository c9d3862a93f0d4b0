package cow

import "github.com/kosa8-vmm/kosa8/internal/machine/filemem"

// fileMemory is a private mapping of files that never change.
type fileMemory struct{ *filemem.Memory }

func newFileMemory(config MemoryConfig) (memoryBacking, error) {
	memory, err := filemem.New(config.Size, config.Dir, config.Device)
	return fileMemory{memory}, err
}

func (m fileMemory) fork() (memoryBacking, error) {
	child, err := m.Fork()
	return fileMemory{child}, err
}

func (m fileMemory) peek(data []byte, offset int64) error {
	return m.Gather(data, []Extent{{Offset: offset, Length: int64(len(data))}})
}

func (m fileMemory) usage() (u MemoryUsage, err error) {
	u.Private, u.Shared, u.Proportional, err = m.Usage()
	return u, err
}
