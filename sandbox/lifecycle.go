package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

const (
	// stopGrace is how long processes have between their stop signal and SIGKILL.
	stopGrace = 10 * time.Second
	// stopTimeout is how long the guest has in all, before its power is cut.
	stopTimeout = time.Minute
)

func (s *sandbox) Pause(ctx context.Context) error {
	return s.change(ctx, func(ctx context.Context, inst *instance) error {
		if inst.paused {
			return nil
		}
		defer s.syncState(inst)
		return inst.pause(ctx)
	}, Running, Paused)
}

func (s *sandbox) Resume(ctx context.Context) error { return s.change(ctx, s.resume, Running, Paused) }

func (s *sandbox) resume(ctx context.Context, inst *instance) error {
	if !inst.paused {
		return nil
	}
	defer s.syncState(inst)
	r := s.record()
	return inst.resume(ctx, &r)
}

// syncState brings the state into line with the machine. It needs no write: after a crash both states mean stopped.
func (s *sandbox) syncState(inst *instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rec.State = inst.state()
}

func (i *instance) state() State {
	if i.paused {
		return Paused
	}
	return Running
}

func (s *sandbox) Stop(ctx context.Context) error {
	return s.change(ctx, func(_ context.Context, inst *instance) error {
		if inst == nil {
			return nil
		}
		// Once begun it goes to the end, since a guest that is half shut down is of no use.
		ctx, cancel := context.WithTimeoutCause(s.ctx, stopTimeout, types.ErrNoAnswer)
		defer cancel()
		err := s.resume(ctx, inst)
		if err == nil && s.record().Docker {
			inst.stopDocker(ctx)
		}
		if err == nil {
			err = inst.stream(ctx, func(ctx context.Context) error { return inst.agent.Shutdown(ctx, stopGrace) })
		}
		reason := ""
		if err != nil {
			reason = "it did not shut down cleanly: " + err.Error()
		}
		why := fault.New(fault.WrongState, "sandbox %s was stopped while the call ran", s.Name())
		return s.halt(Stopped, reason, why)
	})
}

func (s *sandbox) Start(ctx context.Context) error {
	needsDocker := false
	err := s.change(ctx, func(ctx context.Context, inst *instance) error {
		if inst != nil {
			return s.resume(ctx, inst)
		}
		r := s.record()
		if len(r.Slots) == 0 {
			return fault.New(fault.Corrupt, "sandbox %s can only be removed: %s", r.Name, r.Reason)
		}
		if r.Saved != "" {
			// Its processes are given up only if they can never be brought back.
			switch err := s.restoreAlone(ctx); fault.CodeOf(err) {
			case fault.Corrupt, fault.Incompatible, fault.NotFound:
				s.m.logErr("resume a saved sandbox, so it starts from its disk", err)
			default:
				return err
			}
		}
		needsDocker = r.Docker
		return s.startFromDisk(ctx, r)
	})
	if err == nil && needsDocker {
		return s.startDocker(ctx)
	}
	return err
}

func (s *sandbox) startFromDisk(ctx context.Context, r record) error {
	taken, err := s.m.makeRoom(childAllowance)
	if err != nil {
		return err
	}
	defer taken()
	inst, err := s.m.copyKernel(ctx, r.shape, s.policy)
	if err != nil {
		return err
	}
	disk, err := s.m.forkDisk(r.Disk)
	if err == nil {
		err = inst.setData(disk)
	}
	if err == nil {
		err = inst.mount(ctx, r.Slots, identity(&r, true))
	}
	if err == nil {
		// Its secrets may have gone with the authority, which is no reason not to start.
		s.m.logErr("have a guest trust the gateway", inst.trustGateway(ctx, &r))
		r.State = Running
		err = s.install(inst, r)
	}
	if err != nil {
		inst.close()
	}
	return err
}

func (s *sandbox) Rename(ctx context.Context, name string) error {
	return s.change(ctx, func(ctx context.Context, inst *instance) error {
		m, old := s.m, s.Name()
		if name == old {
			return nil
		}
		if _, err := m.sandboxes.Reserve(registry.Exactly(name)); err != nil {
			return err
		}
		if err := s.update(func(r *record) { r.Name, r.Hostname = name, name }); err != nil {
			m.sandboxes.Release(name)
			return err
		}
		m.sandboxes.Rename(old, name)
		if inst == nil {
			return nil
		}
		if inst.renamed = inst.paused; !inst.paused {
			r := s.record()
			m.logErr("tell a guest its new name", inst.ask(ctx, func(ctx context.Context) error {
				return inst.agent.SetIdentity(ctx, identity(&r, true))
			}))
		}
		return nil
	})
}

func (s *sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	if err := types.CheckDuration("TTL", ttl); err != nil {
		return err
	}
	return s.change(ctx, func(context.Context, *instance) error {
		return s.update(func(r *record) { r.Expires = deadline(ttl, time.Time{}) })
	})
}

func (s *sandbox) Remove(ctx context.Context) error {
	return s.m.do(ctx, func(context.Context) error { return s.remove() })
}

func (s *sandbox) remove() error {
	s.cancel(errRemoved(s.Name()))
	s.stateLock.lock()
	defer s.stateLock.unlock()
	if s.gone {
		return fault.Cause(s.ctx)
	}
	return s.erase()
}

// erase does the work of remove. The caller holds the state lock, and has ended s.ctx.
func (s *sandbox) erase() error {
	m := s.m
	unlinked := s.m.records.Remove(s.id)
	inst := s.detach(Stopped, "", fault.Cause(s.ctx))
	s.gone = true
	m.sandboxes.Release(s.Name())
	m.cleanups.Go(func() {
		if inst != nil {
			inst.close()
		}
		s.checkpoints.Clear()
		if unlinked == nil {
			s.removeParts()
		}
	})
	m.log.Info("remove", "sandbox", s.Name())
	return unlinked
}

// removeParts deletes every disk and stored machine of a sandbox, once no power cut can bring its record back.
func (s *sandbox) removeParts() {
	m := s.m
	m.persist("remove a sandbox's disks", func() error {
		if err := m.records.Sync(s.id); err != nil {
			return err
		}
		m.sweep(func(part string) bool { return ownerOf(part) == s.id })
		m.forgetLine(s.line())
		m.trimOrigins(keptOrigins)
		return nil
	})
}

func (m *Manager) sweep(unwanted func(part string) bool) {
	for _, namespace := range []snapshot.Namespace{snapshot.Checkpoints, snapshot.Sandboxes} {
		for _, stored := range m.chunks.List(namespace) {
			if unwanted(stored.Name) {
				m.removeStored(stored.Key)
			}
		}
	}
	for _, name := range m.disks.Names() {
		if unwanted(name) {
			m.removeDisk(name)
		}
	}
}
