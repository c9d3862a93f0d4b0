package sandbox

import (
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// Guest memory is overcommitted: a new machine is charged a small allowance, and not its size.
const (
	defaultReserve = 256 << 20
	childAllowance = 16 << 20
)

// makeRoom refuses to go on unless the host can spare size bytes beyond the reserve, after freeing what it can.
func (m *Manager) makeRoom(size int64) error {
	reserve := m.options.MemoryReserve
	if available := m.relieve(reserve + size); available < reserve+size {
		return fault.New(fault.Exhausted,
			"not enough memory: %s is available, and this needs %s beyond the reserve of %s; remove or stop some sandboxes, or ask for fewer",
			units.FormatSize(available), units.FormatSize(size), units.FormatSize(reserve))
	}
	return nil
}

// makeRoomToLoad charges a stored machine for the pages that it will not share with base.
func (m *Manager) makeRoomToLoad(from, base *snapshot.Snapshot) error {
	memory, err := from.Stream(memoryStream)
	if err != nil {
		return err
	}
	extents, err := memory.Extents()
	if err != nil {
		return err
	}
	var size float64
	for _, extent := range extents {
		size += float64(extent.Length)
	}
	if base != nil {
		size *= 1 - from.Similarity(memoryStream, base)
	}
	return m.makeRoom(childAllowance + int64(size))
}

// expend says whether a host that runs out of memory should kill this copy before others. Copies inherit that, so it
// is said afresh for each sandbox.
func (m *Manager) expend(memory interface{ SetExpendable(bool) error }, expendable bool) {
	if err := memory.SetExpendable(expendable); err != nil {
		m.log.Debug("could not set a machine's out-of-memory score", "error", err)
	}
}

// relieve frees memory that can be had again, until wanted bytes are available, and returns how many are.
// It starts with what is on its way out anyway, then older durable checkpoints, then the latest ones.
func (m *Manager) relieve(wanted int64) int64 {
	for step := 0; ; step++ {
		available, err := m.available()
		if err != nil {
			return wanted // where it cannot be measured, memory is not rationed
		}
		if available >= wanted || step == 3 {
			return available
		}
		if step > 0 {
			for _, s := range m.all() {
				s.shedCheckpoints(func(c *checkpoint) bool {
					return c.durable && (step == 2 || c != s.checkpoints[len(s.checkpoints)-1])
				})
			}
		}
		m.chores.wait()
	}
}
