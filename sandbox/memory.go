package sandbox

import (
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// Guest memory is overcommitted: a new machine is charged a small allowance, and not its size.
const (
	defaultReserve = 256 << 20
	childAllowance = 16 << 20
)

// makeRoom refuses to go on unless the host can spare size bytes beyond the reserve, after freeing what it can. They
// are promised to the caller until it calls taken, when the host's own count has them.
func (m *Manager) makeRoom(size int64) (taken func(), _ error) {
	reserve, promised := m.options.MemoryReserve, m.promised.Add(size)
	taken = func() { m.promised.Add(-size) }
	if available := m.reclaim(reserve + promised); available < reserve+promised {
		taken()
		return nil, fault.New(fault.Exhausted, "not enough memory: %s is available, and this needs %s "+
			"beyond the reserve of %s; remove or stop some sandboxes, or ask for fewer",
			units.FormatSize(max(available-(promised-size), 0)), units.FormatSize(size), units.FormatSize(reserve))
	}
	return taken, nil
}

// makeRoomToLoad charges a stored machine for the pages that it will not share with base.
func (m *Manager) makeRoomToLoad(from, base *snapshot.Snapshot) (taken func(), _ error) {
	size, err := residentSize(from)
	if err != nil {
		return nil, err
	}
	return m.makeRoom(childAllowance + int64(float64(size)*(1-from.Similarity(memoryStream, base))))
}

// residentSize is how much of a stored machine's memory is not zero.
func residentSize(from *snapshot.Snapshot) (size int64, _ error) {
	memory, err := from.Stream(memoryStream)
	if err != nil {
		return 0, err
	}
	extents, err := memory.Extents()
	for _, extent := range extents {
		size += extent.Length
	}
	return size, err
}

// setExpendable says whether a host that runs out of memory should kill this copy before others. Copies inherit that,
// so it is said afresh for each sandbox.
func (m *Manager) setExpendable(memory interface{ SetExpendable(bool) error }, expendable bool) {
	if err := memory.SetExpendable(expendable); err != nil {
		m.log.Debug("could not set a machine's out-of-memory score", "error", err)
	}
}

// reclaim frees memory that can be had again, until wanted bytes are available, and returns how many are.
// It starts with what is on its way out anyway, then older durable checkpoints, then the latest ones.
func (m *Manager) reclaim(wanted int64) int64 {
	evictions := map[int]history.Eviction{1: history.OlderDurable, 2: history.AllDurable}
	for step := 0; ; step++ {
		available, err := m.available()
		if err != nil {
			return wanted // where it cannot be measured, memory is not rationed
		}
		if available >= wanted || step > len(evictions) {
			return available
		}
		if which, ok := evictions[step]; ok {
			for _, s := range m.all() {
				s.checkpoints.Evict(which)
			}
		}
		m.cleanups.Wait()
	}
}
