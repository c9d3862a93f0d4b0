package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// maxBases is how many resumed machines stay at hand for later ones to share memory with.
const maxBases = 16

// savedKey ties a saved machine to the disk that it was saved with. Each new instance gets a newly named disk, so
// old memory can never be paired with a disk that has moved on.
func savedKey(disk string) snapshot.Key {
	return snapshot.Key{Namespace: snapshot.Sandboxes, Name: disk}
}

// saveAll is the part of Close that saves machines. No other call is in flight.
func (m *Manager) saveAll() error {
	all := m.all()
	states := make([]State, len(all))
	// All stop first, so that none competes with the saving.
	var group errgroup.Group
	for i, s := range all {
		group.Go(func() error {
			s.recordCrash()
			if s.inst == nil {
				return nil
			}
			if states[i] = s.inst.state(); states[i] == Running {
				s.syncGuest()
				return s.inst.pause(s.ctx)
			}
			return nil
		})
	}
	m.logErr("pause a sandbox", group.Wait())
	var errs []error
	for i, s := range all {
		if s.inst == nil {
			continue
		}
		reason := "it was saved when kosa8 shut down"
		if err := s.saveMachine(states[i]); err != nil {
			reason = "it could not be saved when kosa8 shut down: " + err.Error()
			errs = append(errs, fmt.Errorf("save sandbox %s: %w", s.Name(), err))
		}
		errs = append(errs, s.halt(Stopped, reason, errClosed))
	}
	return errors.Join(errs...)
}

// syncGuest gets the guest's files onto its disk, in case its memory cannot be saved or never resumes.
func (s *sandbox) syncGuest() {
	ctx, cancel := context.WithTimeoutCause(s.ctx, stopGrace, types.ErrNoAnswer)
	defer cancel()
	s.m.logErr("sync a guest", s.inst.stream(ctx, s.inst.agent.Sync))
}

func (s *sandbox) saveMachine(state State) error {
	if !s.inst.paused {
		return errors.New("it could not be paused")
	}
	snap, err := s.inst.capture(s.ctx, s.m.holdTimeout, nil)
	if err != nil {
		return err
	}
	defer snap.Release()
	if err := s.inst.flush(); err != nil {
		return err
	}
	if err := snap.store(s.ctx, savedKey(s.record().Disk)); err != nil {
		return err
	}
	return s.update(func(r *record) {
		r.Saved, r.Tracking = state, s.inst.track && (!s.inst.unstarted || s.inst.keepTracking)
	})
}

// resumeSaved takes the state lock of each saved sandbox before Open returns, and brings them back oldest first.
func (m *Manager) resumeSaved() {
	saved := slices.DeleteFunc(m.all(), func(s *sandbox) bool { return s.rec.Saved == "" })
	for _, s := range saved {
		s.stateLock.lock()
	}
	m.calls.Go(func() {
		var bases baseCache
		defer bases.trim(0)
		for _, s := range saved {
			ctx, cancel := join(m.ctx, s.ctx)
			if err := fault.Explain(ctx, s.restoreSaved(ctx, &bases, s.record().Saved)); err != nil {
				// The record on disk stays as it is, so Start or the next Open tries again.
				s.detach(Failed, "it could not be resumed: "+err.Error(), err)
				m.logErr("resume sandbox "+s.Name(), err)
			}
			cancel()
			close(s.ready)
			s.stateLock.unlock()
		}
	})
}

func (s *sandbox) restoreAlone(ctx context.Context) error {
	var bases baseCache
	defer bases.trim(0)
	return s.restoreSaved(ctx, &bases, Running)
}

// restoreSaved loads a saved sandbox over the base that is most like it, so that forks share memory again.
func (s *sandbox) restoreSaved(ctx context.Context, bases *baseCache, state State) error {
	if err := fault.Cause(ctx); err != nil {
		return err
	}
	r := s.record()
	from, err := s.m.chunks.Get(savedKey(r.Disk))
	if err != nil {
		return err
	}
	snap, err := s.m.loadWithDisk(ctx, from, bases.closest(r.shape, from))
	if err != nil {
		return errors.Join(err, from.Close())
	}
	bases.trim(maxBases - 1)
	*bases = append(*bases, &loaded{snap, from, r.shape})
	inst, err := snap.copy(s.policy)
	if err != nil {
		return err
	}
	r.State, inst.track, inst.keepTracking = state, r.Provisional, r.Tracking
	return s.replace(ctx, inst, r)
}

// A baseCache holds resumed machines, in order of last use.
type baseCache []*loaded

func (f *baseCache) closest(shape shape, to *snapshot.Snapshot) *loaded {
	best, most := -1, 0.0
	for i, r := range *f {
		if r.shape != shape || r.Lost() {
			continue
		}
		if similarity := to.Similarity(memoryStream, r.from); similarity > most {
			best, most = i, similarity
		}
	}
	if best < 0 {
		return nil
	}
	chosen := (*f)[best]
	*f = append(slices.Delete(*f, best, best+1), chosen)
	return chosen
}

func (f *baseCache) trim(keep int) {
	for ; len(*f) > keep; *f = (*f)[1:] {
		oldest := (*f)[0]
		oldest.Release()
		oldest.m.logErr("close a stored machine", oldest.from.Close())
		oldest.m.garbage.Store(true)
	}
}
