package sandbox

import (
	"context"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

const housekeepingInterval = time.Second

// every repeats a job until Close.
func (m *Manager) every(job func()) {
	ticks := time.Tick(housekeepingInterval)
	for {
		select {
		case <-ticks:
			job()
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Manager) housekeep() {
	evict := false
	for _, s := range m.all() {
		if s.record().expired() {
			m.log.Info("the TTL ran out", "sandbox", s.Name())
			m.reap(s)
		}
		evict = evict || slices.ContainsFunc(s.checkpoints.InRAM(), func(c Checkpoint) bool { return c.Durable })
	}
	m.logErr("sync a record", m.records.SyncAll())
	if evict {
		// Checkpoints give way well before a fork would be refused.
		m.reclaim(2 * m.options.MemoryReserve)
	}
}

func (r record) expired() bool { return !r.Expires.IsZero() && !time.Now().Before(r.Expires) }

// reap removes a sandbox that someone else may have removed already.
func (m *Manager) reap(s *sandbox) {
	if err := s.remove(); fault.CodeOf(err) != fault.NotFound {
		m.logErr("remove a sandbox", err)
	}
}

func (m *Manager) collect() {
	if m.garbage.Swap(false) {
		if err := m.chunks.Collect(m.ctx); m.ctx.Err() == nil {
			m.logErr("compact the chunk store", err)
		}
	}
}

// Prune removes the images that no sandbox uses, templates that are out of date or for those images, and stored
// data that nothing refers to. Snapshots stay, and hold their own copies of images.
func (m *Manager) Prune(ctx context.Context, options PruneOptions) (PruneResult, error) {
	return within(ctx, m, func(ctx context.Context) (PruneResult, error) {
		result, before := PruneResult{Sandboxes: []string{}, Images: []string{}}, m.diskUse()
		if options.All {
			result.Sandboxes = m.pruneSandboxes(ctx)
		}
		m.pruneTemplates()
		m.cleanups.Drain()
		removed, err := m.images.Prune(func(img image.Image) bool { return m.imagePool.InUse(img.Digest) })
		for _, img := range removed {
			m.logErr("close an image", m.imagePool.CloseUnused(img.Digest))
			result.Images = append(result.Images, shownName(img))
		}
		if err == nil {
			err = m.disks.Settle()
		}
		if err == nil {
			err = m.chunks.Collect(ctx)
		}
		result.FreedBytes = max(before-m.diskUse(), 0)
		return result, err
	})
}

func (m *Manager) pruneSandboxes(ctx context.Context) []string {
	removed := []string{}
	for _, s := range m.all() {
		err := s.transition(ctx, func(context.Context, *instance) error {
			removed = append(removed, s.Name())
			s.cancel(errNoSandbox(s.Name()))
			m.logErr("remove a sandbox", s.erase())
			return nil
		}, Stopped, Failed)
		if err != nil {
			m.log.Debug("not pruned", "sandbox", s.Name(), "reason", err)
		}
	}
	return removed
}

func (m *Manager) pruneTemplates() {
	used := map[string]bool{"": true}
	for _, s := range m.all() {
		if slots := s.record().Slots; len(slots) > 0 {
			used[slots[0]] = true
		}
	}
	m.templates.Drop(func(key templateKey) bool { return !used[key.image] })
	current, err := m.findBundle()
	for _, stored := range m.chunks.List(snapshot.Templates) {
		if err != nil || !strings.HasPrefix(stored.Name, templatePrefix(current)) {
			m.removeStored(stored.Key)
		}
	}
}

// diskUse adds up the blocks of the stores' files. Files that vanish meanwhile count for nothing.
func (m *Manager) diskUse() (total int64) {
	for _, dir := range []string{disksDir, chunksDir, imagesDir} {
		_ = filepath.WalkDir(m.path(dir), func(path string, _ fs.DirEntry, _ error) error {
			var stat syscall.Stat_t
			if syscall.Lstat(path, &stat) == nil {
				total += stat.Blocks * 512
			}
			return nil
		})
	}
	return total
}

// Guest memory is overcommitted: a new machine is charged a small allowance, and not its size.
const (
	defaultReserve = 256 << 20
	childAllowance = 16 << 20
)

// makeRoom refuses to go on unless the host can spare size bytes beyond the reserve, after freeing what it can.
func (m *Manager) makeRoom(size int64) error {
	reserve := m.options.MemoryReserve
	if available := m.reclaim(reserve + size); available < reserve+size {
		return fault.New(fault.Exhausted, "not enough memory: %s is available, and this needs %s "+
			"beyond the reserve of %s; remove or stop some sandboxes, or ask for fewer",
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
