package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

func (s *sandbox) Checkpoint(ctx context.Context, options CheckpointOptions) (Checkpoint, error) {
	if err := history.CheckLabel(options.Label); err != nil {
		return Checkpoint{}, err
	}
	return within(ctx, s.m, func(ctx context.Context) (Checkpoint, error) {
		var pending history.Pending
		err := s.transition(ctx, func(ctx context.Context, inst *instance) (err error) {
			pending, err = s.checkpoint(ctx, inst, history.Record{Label: options.Label})
			return err
		}, Running, Paused)
		if err != nil {
			return Checkpoint{}, err
		}
		if options.Wait {
			defer s.m.pacer.Hurry()()
		}
		return pending(ctx, options.Wait)
	})
}

// checkpoint completes c, and takes it. It needs the state lock.
func (s *sandbox) checkpoint(ctx context.Context, inst *instance, c history.Record) (_ history.Pending, err error) {
	watch := startWatch("checkpoint", s.Name())
	defer func() { s.m.report(watch, err) }()
	taken, err := s.m.makeRoom(childAllowance)
	if err != nil {
		return nil, err
	}
	defer taken()
	watch.lap("admit")
	snap, err := inst.capture(ctx, s.m.holdTimeout, watch)
	if err != nil {
		return nil, err
	}
	c.ID, c.Created, c.Slots, c.Unquiesced = registry.NewID(), time.Now(), snap.Slots, snap.unquiesced
	if err := s.write(s.record(), c); err != nil {
		snap.Release()
		return nil, err
	}
	return s.checkpoints.Add(s.ctx, c, snap, func(ctx context.Context) error {
		err := s.store(ctx, s.checkpointKey(c.ID), snap)
		if err == nil {
			s.m.setExpendable(snap.vm, true)
		} else if ctx.Err() == nil {
			err = fmt.Errorf("save checkpoint %s: %w", c.ID, err)
			s.m.logErr("save a checkpoint", err)
		}
		return err
	}), nil
}

func (s *sandbox) checkpointKey(id string) snapshot.Key {
	return snapshot.Key{Namespace: snapshot.Checkpoints, Name: partName(s.id, id)}
}

// store writes the chunk store's key last, so that its presence vouches for the disk and the record too.
func (s *sandbox) store(ctx context.Context, key snapshot.Key, snap *memSnapshot) error {
	disk, err := snap.vm.Disk(dataDisk).Writable.Fork()
	if err != nil {
		return err
	}
	if err = disk.SetName(key.Name); err == nil {
		err = disk.Flush()
	}
	if err = errors.Join(err, disk.Close()); err == nil {
		err = s.m.records.Sync(s.id)
	}
	if err == nil {
		err = snap.store(ctx, key)
	}
	if err != nil {
		s.m.removeDisk(key.Name)
	}
	return err
}

func (s *sandbox) deleteCheckpoint(id string) {
	key := s.checkpointKey(id)
	s.m.removeStored(key)
	s.m.removeDisk(key.Name)
}

func (s *sandbox) Checkpoints() ([]Checkpoint, error) {
	if err := fault.Cause(s.ctx); err != nil {
		return []Checkpoint{}, err
	}
	return s.checkpoints.Describe(), nil
}

func (s *sandbox) Rewind(ctx context.Context, to string) (target Checkpoint, err error) {
	err = s.change(ctx, func(ctx context.Context, _ *instance) error {
		c, err := s.findCheckpoint(to)
		if err != nil {
			return err
		}
		watch := startWatch("rewind", s.Name())
		if err = s.rewind(ctx, c.ID, watch); err == nil {
			// It may have become durable meanwhile.
			latest, _ := s.findCheckpoint(c.ID)
			target = cmp.Or(latest, c)
		}
		s.m.report(watch, err)
		return err
	})
	return target, err
}

func (s *sandbox) findCheckpoint(to string) (Checkpoint, error) {
	for _, c := range slices.Backward(s.checkpoints.Describe()) {
		if to == "" || to == c.ID || to == c.Label {
			return c, nil
		}
	}
	if to == "" {
		return Checkpoint{}, fault.New(fault.NotFound, "sandbox %s has no checkpoint to rewind to", s.Name())
	}
	return Checkpoint{}, fault.New(fault.NotFound, "sandbox %s has no checkpoint with the id or label %q", s.Name(), to)
}

// rewind has the new machine running before it gives up the old one.
func (s *sandbox) rewind(ctx context.Context, id string, watch *stopwatch) error {
	source, err := s.checkpoints.Open(id, func() (*memSnapshot, error) { return s.loadCheckpoint(ctx, id) })
	if err != nil {
		return err
	}
	defer source.Release()
	watch.lap("load")
	taken, err := s.m.makeRoom(childAllowance)
	if err != nil {
		return err
	}
	defer taken()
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

func (s *sandbox) loadCheckpoint(ctx context.Context, id string) (*memSnapshot, error) {
	from, err := s.m.chunks.Get(s.checkpointKey(id))
	if err != nil {
		return nil, err
	}
	defer from.Close()
	snap, err := s.m.loadWithDisk(ctx, from, nil)
	if err == nil {
		s.m.setExpendable(snap.vm, true)
	}
	return snap, err
}
