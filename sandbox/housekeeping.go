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
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

const housekeepingInterval = time.Second

// every repeats a job until Close.
func (m *Manager) every(job func()) {
	ticker := time.NewTicker(housekeepingInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			job()
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Manager) housekeep() {
	evictable := false
	for _, s := range m.all() {
		if s.record().expired() {
			m.log.Info("the TTL ran out", "sandbox", s.Name())
			m.reap(s)
		}
		evictable = evictable || slices.ContainsFunc(s.checkpoints.InRAM(), func(c Checkpoint) bool { return c.Durable })
	}
	m.logErr("sync a record", m.records.SyncAll())
	if evictable {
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
