package sandbox

import (
	"context"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func (s *sandbox) Rewind(ctx context.Context, to string) (target Checkpoint, err error) {
	err = s.change(ctx, func(ctx context.Context, _ *instance) (err error) {
		c, err := s.findCheckpoint(to)
		if err != nil {
			return err
		}
		watch := startWatch("rewind", s.Name())
		if err = s.rewind(ctx, c, watch); err == nil {
			target = s.describe(c)
		}
		s.m.report(watch, err)
		return err
	})
	return target, err
}

func (s *sandbox) findCheckpoint(to string) (*checkpoint, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(latest(s.checkpoints)) {
		if to == "" || to == c.ID || to == c.Label {
			return c, nil
		}
	}
	if to == "" {
		return nil, fault.New(fault.NotFound, "sandbox %s has no checkpoint to rewind to", s.rec.Name)
	}
	return nil, fault.New(fault.NotFound, "sandbox %s has no checkpoint with the id or label %q", s.rec.Name, to)
}

// rewind has the new machine running before it gives up the old one.
func (s *sandbox) rewind(ctx context.Context, c *checkpoint, watch *stopwatch) error {
	source, err := s.recall(ctx, c)
	if err != nil {
		return err
	}
	defer source.release()
	watch.lap("load")
	if err := s.m.makeRoom(childAllowance); err != nil {
		return err
	}
	inst, err := source.copy(s.policy)
	if err != nil {
		return err
	}
	watch.lap("clone")
	defer watch.lap("wake")
	r := s.record()
	r.State = Running
	r.Generation++
	return s.replace(ctx, inst, r)
}

// replace takes over a sleeping machine, wakes it unless r is paused, and installs it.
func (s *sandbox) replace(ctx context.Context, inst *instance, r record) (err error) {
	inst.stale = true // the copy may be from before a rename
	s.m.expend(inst.vm, r.Provisional)
	if r.State == Running {
		err = inst.resume(ctx, &r)
	}
	if err == nil {
		err = s.install(inst, r)
	}
	if err != nil {
		inst.close()
	}
	return err
}

// recall returns a checkpoint's still, from disk if it is no longer in RAM. The caller must release it.
func (s *sandbox) recall(ctx context.Context, c *checkpoint) (*still, error) {
	s.shedCheckpoints(func(other *checkpoint) bool { return other == c && c.still.lost() })
	s.mu.Lock()
	st, durable := c.still, c.durable
	if st != nil {
		st.retain()
	}
	s.mu.Unlock()
	if st != nil {
		return st, nil
	}
	if !durable {
		return nil, fault.New(fault.NotFound, "checkpoint %s is lost: the host killed its copy in memory before it was saved", c.ID)
	}
	from, err := s.m.chunks.Get(s.checkpointKey(c.ID))
	if err != nil {
		return nil, err
	}
	defer from.Close()
	if st, err = s.m.loadWithDisk(ctx, from, nil); err != nil {
		return nil, err
	}
	s.m.expend(st.vm, true)
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.checkpoints, c) {
		c.still = st.retain()
	}
	return st, nil
}
