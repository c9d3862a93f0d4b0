package sandbox

import (
	"context"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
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
	m.logErr("remove an old job", m.jobs.Trim())
	m.retries.run()
	if m.slept() {
		m.stepClocks()
	}
	if evict {
		// Checkpoints give way well before a fork would be refused.
		m.reclaim(2 * m.options.MemoryReserve)
	}
}

// retries are clean-ups that have failed. Those that Close finds there are left to the next Open.
type retries struct {
	mu   sync.Mutex
	jobs []func() error
}

func (r *retries) add(jobs ...func() error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.jobs = append(r.jobs, jobs...)
}

func (r *retries) run() {
	r.mu.Lock()
	jobs := r.jobs
	r.jobs = nil
	r.mu.Unlock()
	r.add(slices.DeleteFunc(jobs, func(job func() error) bool { return job() == nil })...)
}

// persist does a job now, and again at each round of housekeeping until it succeeds.
func (m *Manager) persist(step string, job func() error) {
	if err := job(); err != nil {
		m.logErr(step+" yet", err)
		m.retries.add(job)
	}
}

// watchSleep returns a function that reports whether the wall clock has leapt since its last call, as it does when
// the host wakes from sleep. The guests' clocks have then stood still.
func watchSleep() func() bool {
	last := time.Now()
	return func() bool {
		before := last
		last = time.Now()
		return (last.Round(0).Sub(before.Round(0)) - last.Sub(before)).Abs() > time.Second
	}
}

// stepClocks leaves out paused guests, whose clocks are set when they resume.
func (m *Manager) stepClocks() {
	for _, s := range m.all() {
		m.calls.Go(func() {
			err := s.ask(m.ctx, func(ctx context.Context, agent *guest.Client) error { return agent.SetClock(ctx) })
			if fault.CodeOf(err) != fault.WrongState {
				m.logErr("set a guest's clock", err)
			}
		})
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
		m.trimOrigins(0)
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
