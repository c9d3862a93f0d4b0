package vmm

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hugepage"
	"github.com/kosa8-vmm/kosa8/internal/machine/virtio"
)

// discard gives the host back the huge pages that lie wholly in ranges of guest addresses. Less would split them.
func (g guestMemory) discard(pages *hugepage.Keeper, ranges []cow.Extent) error {
	extents, err := g.translate(ranges)
	if err != nil {
		return err
	}
	files := filemem.Of(g.memory.Mapping())
	for _, e := range extents {
		start, end := (e.Offset+hugepage.Size-1)&^(hugepage.Size-1), (e.Offset+e.Length)&^(hugepage.Size-1)
		switch {
		case start >= end:
		case files != nil:
			err = files.Discard(filemem.Extent{Offset: start, Length: end - start})
		default:
			err = pages.Discard(start, end-start)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// FinishReporting has a running guest report the memory that it has free, which each of its forks would otherwise do
// for itself. Linux spreads that over half a minute, so the guest's clocks are put forward by as much: call it while
// the guest is idle, just after it has booted. Without [Config.FreePageReporting] and a driver, it does nothing.
func (m *Machine) FinishReporting(ctx context.Context) error {
	const (
		// Linux makes a pass every two seconds, over at least a sixteenth of what is free.
		skip      = 2500 * time.Millisecond
		maxPasses = 64
		// One pass can seem silent because the guest had yet to set its timer.
		silentPasses = 2
	)
	if m.board.balloon == nil {
		return nil
	}
	pace := reportPace{balloon: m.board.balloon}
	for pass, silent := 0, 0; pass < maxPasses && silent < silentPasses; pass++ {
		before, driven := m.board.balloon.Reports()
		if !driven {
			return nil
		}
		if err := m.skipTime(skip); err != nil {
			return err
		}
		after, err := pace.awaitPass(ctx, before)
		if err != nil {
			return err
		}
		if silent++; after > before {
			silent = 0
		}
	}
	return nil
}

// reportPace learns how long reports take on this host, as nothing but silence shows that a guest has no more.
type reportPace struct {
	balloon *virtio.Balloon
	slowest time.Duration
}

// awaitPass returns the count of reports once it has stopped rising.
func (p *reportPace) awaitPass(ctx context.Context, count uint64) (uint64, error) {
	const interval, minTimeout, maxTimeout = 2 * time.Millisecond, 10 * time.Millisecond, time.Second
	timeout := min(max(2*p.slowest, minTimeout), maxTimeout)
	if count == 0 {
		timeout = maxTimeout
	}
	for last := time.Now(); time.Since(last) < timeout; {
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return 0, ctx.Err()
		}
		if now, _ := p.balloon.Reports(); now > count {
			p.slowest = max(p.slowest, time.Since(last))
			count, last, timeout = now, time.Now(), min(max(p.slowest, minTimeout), maxTimeout)
		}
	}
	return count, nil
}

// skipTime puts the guest's clocks forward, and leaves it running.
func (m *Machine) skipTime(by time.Duration) error {
	return m.whilePaused(func() error {
		later, err := m.hypervisor.SkipTime(m.paused.CPU, m.shape.CPUs, by)
		if err != nil {
			return err
		}
		return m.run(later)
	})
}
