package cow

import (
	"io"
	"os"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// MemoryConfig describes new memory.
type MemoryConfig struct {
	// Size is in bytes, and a multiple of 2 MiB.
	Size int64
	// Strategy is the [DefaultStrategy] if it is empty.
	Strategy Strategy
	// Dir is where a strategy may keep temporary files. Empty means the system's default.
	Dir string
	// Device, if set, stays open in each process that maps this memory or a fork of it.
	Device *os.File
}

// MemoryUsage is what one copy of some memory costs the host. Sizes are in bytes.
type MemoryUsage struct {
	Shared       int64 // resident, and also part of another copy
	Private      int64 // resident, and freed if this copy is closed
	Proportional int64 // Private, plus this copy's share of Shared
	PageTables   int64
	// CPUTime is that of the process which holds the memory and runs its vCPUs. It is 0 unless that is a space.
	CPUTime time.Duration
}

// memoryBacking is what a strategy provides. Memory has checked all ranges.
type memoryBacking interface {
	space.Owner
	Gather(data []byte, from []Extent) error
	Scatter(data []byte, to []Extent) error
	Extents() ([]Extent, error)
	SetExpendable(bool) error
	Done() <-chan struct{}
	Err() error
	Close()

	peek(data []byte, offset int64) error
	fork() (memoryBacking, error)
	usage() (MemoryUsage, error)
}

// Memory starts as zeros, costs only what is written, and forks without copying data.
// Its methods are safe for concurrent use, and it holds no lock of its own.
type Memory struct {
	size     int64
	backing  memoryBacking
	strategy Strategy
}

const hugePage = 2 << 20

// NewMemory makes memory that is all zero.
func NewMemory(config MemoryConfig) (*Memory, error) {
	if config.Size <= 0 || config.Size%hugePage != 0 {
		return nil, fault.New(fault.Invalid, "memory size %d is not a positive multiple of 2 MiB", config.Size)
	}
	backing, strategy, _, err := newBacking(config)
	if err != nil {
		return nil, err
	}
	return &Memory{config.Size, backing, strategy}, nil
}

// Fork returns an independent copy. A write that races with it may reach only one side.
func (m *Memory) Fork() (*Memory, error) {
	backing, err := m.backing.fork()
	if err != nil {
		return nil, err
	}
	return &Memory{m.size, backing, m.strategy}, nil
}

// Size returns the size in bytes.
func (m *Memory) Size() int64 { return m.size }

// Extents lists the ranges that have been written.
func (m *Memory) Extents() ([]Extent, error) { return m.backing.Extents() }

// ReadAt reads without unsharing anything, which suits bulk reads. Keep to Extents: on some
// hosts, reading memory that was never written makes later forks slower.
func (m *Memory) ReadAt(data []byte, offset int64) (int, error) {
	if err := m.checkCovers([]Extent{{Offset: offset}}, nil); err != nil {
		return 0, err
	}
	n := int(min(int64(len(data)), m.size-offset))
	if err := m.backing.peek(data[:n], offset); err != nil {
		return 0, err
	}
	if n < len(data) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt writes all of data or fails.
func (m *Memory) WriteAt(data []byte, offset int64) (int, error) {
	if err := m.Scatter(data, []Extent{{Offset: offset, Length: int64(len(data))}}); err != nil {
		return 0, err
	}
	return len(data), nil
}

// Gather fills data from the extents, in order. It is quicker than ReadAt, but may unshare
// the pages that it reads.
func (m *Memory) Gather(data []byte, from []Extent) error {
	if err := m.checkCovers(from, data); err != nil {
		return err
	}
	return m.backing.Gather(data, from)
}

// Scatter writes data to the extents. Each is visible before the next is begun.
func (m *Memory) Scatter(data []byte, to []Extent) error {
	if err := m.checkCovers(to, data); err != nil {
		return err
	}
	return m.backing.Scatter(data, to)
}

// checkCovers fails unless the extents lie within the memory, and are long enough for data.
func (m *Memory) checkCovers(extents []Extent, data []byte) error {
	var sum int64
	for _, e := range extents {
		if e.Offset < 0 || e.Length < 0 || e.Offset > m.size || e.Length > m.size-e.Offset {
			return fault.New(fault.Invalid, "%d bytes at %#x lie outside memory of %d bytes",
				e.Length, e.Offset, m.size)
		}
		sum += e.Length
	}
	if sum < int64(len(data)) {
		return fault.New(fault.Invalid, "extents of %d bytes are too short for %d bytes", sum, len(data))
	}
	return nil
}

// Usage measures this copy.
func (m *Memory) Usage() (MemoryUsage, error) { return m.backing.usage() }

// SetExpendable asks a host that runs out of memory to end this copy before others.
// Forks inherit the setting.
func (m *Memory) SetExpendable(expendable bool) error { return m.backing.SetExpendable(expendable) }

// Mapping is how this module's hypervisor back ends find the memory.
func (m *Memory) Mapping() space.Mapping { return space.OwnedBy(m.backing) }

// Done is closed when the memory is closed, or lost because the host killed its process.
func (m *Memory) Done() <-chan struct{} { return m.backing.Done() }

// Err says why Done is closed, and is nil until then.
func (m *Memory) Err() error { return m.backing.Err() }

// Close frees what no other copy shares.
func (m *Memory) Close() error {
	m.backing.Close()
	return nil
}
