package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

const (
	keptCheckpoints = 10
	maxLabel        = 200
)

type checkpointRecord struct {
	ID      string    `json:"id"`
	Label   string    `json:"label,omitempty"`
	Created time.Time `json:"created"`
	Slots   []string  `json:"slots"`
	Unheld  bool      `json:"unheld,omitempty"`
}

// A checkpoint is in RAM, on disk or both. It is on disk once the chunk store has its key.
type checkpoint struct {
	checkpointRecord
	abandon context.CancelFunc // stops the saving
	settled chan struct{}      // closed when the saving has ended

	// sandbox.mu guards these.
	still   *still
	durable bool
	err     error
}

func (s *sandbox) checkpointKey(id string) snapshot.Key {
	return snapshot.Key{Namespace: snapshot.Checkpoints, Name: partName(s.id, id)}
}

// describe needs sandbox.mu.
func (c *checkpoint) describe() Checkpoint {
	d := Checkpoint{ID: c.ID, Label: c.Label, Created: c.Created, Durable: c.durable}
	if c.err != nil {
		d.Error = c.err.Error()
	}
	if c.Unheld {
		d.Warning = unheldWarning
	}
	return d
}

func (s *sandbox) describe(c *checkpoint) Checkpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.describe()
}

func checkLabel(label string) error {
	if len(label) > maxLabel || strings.ContainsFunc(label, unicode.IsControl) {
		return fault.New(fault.Invalid, "the label %.40q must be one line of at most %d bytes", label, maxLabel)
	}
	return nil
}

func (s *sandbox) Checkpoint(ctx context.Context, options CheckpointOptions) (Checkpoint, error) {
	if err := checkLabel(options.Label); err != nil {
		return Checkpoint{}, err
	}
	return within(ctx, s.m, func(ctx context.Context) (Checkpoint, error) {
		var c *checkpoint
		err := s.transition(ctx, func(ctx context.Context, inst *instance) (err error) {
			c, err = s.checkpoint(ctx, inst, options.Label)
			return err
		}, Running, Paused)
		if err == nil && options.Wait {
			err = s.awaitDurable(ctx, c)
		}
		if err != nil {
			return Checkpoint{}, err
		}
		return s.describe(c), nil
	})
}

// checkpoint needs the turn.
func (s *sandbox) checkpoint(ctx context.Context, inst *instance, label string) (_ *checkpoint, err error) {
	watch := startWatch("checkpoint", s.Name())
	defer func() { s.m.report(watch, err) }()
	if err := s.m.makeRoom(childAllowance); err != nil {
		return nil, err
	}
	watch.lap("admit")
	st, err := inst.capture(ctx, s.m.holdPatience, watch)
	if err != nil {
		return nil, err
	}
	c := &checkpoint{checkpointRecord: checkpointRecord{newID(), label, time.Now(), st.Slots, st.unheld}, still: st}
	if err := s.write(s.record(), c.checkpointRecord); err != nil {
		st.release()
		return nil, err
	}
	saveCtx, abandon := context.WithCancel(s.ctx)
	c.abandon, c.settled = abandon, make(chan struct{})
	st.retain()
	s.mu.Lock()
	s.checkpoints = append(s.checkpoints, c)
	s.mu.Unlock()
	s.m.saves.start(func() { s.save(saveCtx, c, st) })
	s.trimCheckpoints()
	return c, nil
}

func (s *sandbox) save(ctx context.Context, c *checkpoint, st *still) {
	defer close(c.settled)
	defer c.abandon()
	defer st.release()
	err := s.store(ctx, s.checkpointKey(c.ID), st)
	switch {
	case err == nil:
		s.m.expend(st.vm, true)
	case s.ctx.Err() != nil:
		err = cause(s.ctx)
	case ctx.Err() != nil:
		err = fault.New(fault.NotFound, "checkpoint %s was displaced by %d newer ones before it was saved", c.ID, keptCheckpoints)
	default:
		err = fmt.Errorf("save checkpoint %s: %w", c.ID, err)
		s.m.note("save a checkpoint", err)
	}
	s.mu.Lock()
	c.durable, c.err = err == nil, err
	s.mu.Unlock()
	s.trimCheckpoints()
}

// store writes the chunk store's key last, so that its presence vouches for the disk and the record too.
func (s *sandbox) store(ctx context.Context, key snapshot.Key, st *still) error {
	disk, err := st.vm.Disk(dataDisk).Writable.Fork()
	if err != nil {
		return err
	}
	if err = disk.SetName(key.Name); err == nil {
		err = disk.Flush()
	}
	if err = errors.Join(err, disk.Close()); err == nil {
		err = s.syncRecord()
	}
	if err == nil {
		err = st.store(ctx, key)
	}
	if err != nil {
		s.m.removeDisk(key.Name)
	}
	return err
}

// awaitDurable drops a checkpoint that could not be saved, so that a failed call leaves nothing.
func (s *sandbox) awaitDurable(ctx context.Context, c *checkpoint) error {
	select {
	case <-c.settled:
	case <-ctx.Done():
		return cause(ctx)
	}
	s.mu.Lock()
	err := c.err
	if err != nil {
		s.checkpoints = slices.DeleteFunc(s.checkpoints, func(other *checkpoint) bool { return other == c })
	}
	s.mu.Unlock()
	if err != nil {
		s.forget(c)
	}
	return err
}

func (s *sandbox) Checkpoints() ([]Checkpoint, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	list := []Checkpoint{}
	for _, c := range latest(s.checkpoints) {
		list = append(list, c.describe())
	}
	return list, cause(s.ctx)
}

// latest returns the checkpoints that users see.
func latest(all []*checkpoint) []*checkpoint { return all[max(len(all)-keptCheckpoints, 0):] }

// surplus splits checkpoints into those to keep and those to drop. An older durable one stays, out of sight, until
// enough newer ones are durable: a full disk or a crash must not cost what was already safe.
func surplus(all []*checkpoint) (keep, drop []*checkpoint) {
	durable := 0
	for i, c := range slices.Backward(all) {
		if c.durable {
			durable++
		}
		if i >= len(all)-keptCheckpoints || c.durable && durable <= keptCheckpoints {
			keep = append(keep, c)
		} else {
			drop = append(drop, c)
		}
	}
	slices.Reverse(keep)
	return keep, drop
}

func (s *sandbox) trimCheckpoints() {
	var dropped []*checkpoint
	s.mu.Lock()
	s.checkpoints, dropped = surplus(s.checkpoints)
	s.mu.Unlock()
	for _, c := range dropped {
		s.m.chores.start(func() { s.forget(c) })
	}
	s.shedCheckpoints(func(c *checkpoint) bool { return !slices.Contains(latest(s.checkpoints), c) })
}

// forget frees a checkpoint that is no longer listed. The record may still name it, which Open ignores.
func (s *sandbox) forget(c *checkpoint) {
	if c.settled != nil {
		c.abandon()
		<-c.settled
	}
	s.mu.Lock()
	st := c.still
	c.still = nil
	s.mu.Unlock()
	if st != nil {
		st.release()
	}
	key := s.checkpointKey(c.ID)
	s.m.removeStored(key)
	s.m.removeDisk(key.Name)
}

// shedCheckpoints frees the RAM of those that match, which is called with sandbox.mu held.
func (s *sandbox) shedCheckpoints(match func(*checkpoint) bool) {
	var shed []*still
	s.mu.Lock()
	for _, c := range s.checkpoints {
		if c.still != nil && match(c) {
			shed, c.still = append(shed, c.still), nil
		}
	}
	s.mu.Unlock()
	for _, st := range shed {
		st.release()
	}
}

func (s *sandbox) holdsDurableCheckpoint() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.checkpoints, func(c *checkpoint) bool { return c.durable && c.still != nil })
}
