package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

func (s *sandbox) Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error) {
	if err := explore.Check(candidates, options); err != nil {
		return nil, err
	}
	host := explore.Host{
		Parent: s.handle, GuestTimeout: guestTimeout,
		Fork: s.forkBranches, Changes: branchChanges, Lines: s.branchLines, Keep: keepBranch, Promote: s.promote,
		Harm: branchHarm, Remove: func(branch *Sandbox) { s.m.reap(inner(branch)) },
	}
	return within(ctx, s.m, func(ctx context.Context) (*ExploreResult, error) {
		defer s.m.pacer.Work()()
		if options.Image != "" {
			img, err := s.m.fetch(ctx, options.Image, options.Registry)
			if err != nil {
				return nil, err
			}
			defer img.unpin()
			host.StartContainer = func(ctx context.Context, branch *Sandbox) (string, error) {
				_, id, err := inner(branch).startContainer(ctx, img, Command{Dir: guest.Workspace})
				return id, err
			}
		}
		return explore.Run(ctx, host, candidates, options)
	})
}

func (s *sandbox) forkBranches(ctx context.Context, count, awake int, ttl time.Duration) (*ForkResult, error) {
	names := registry.BranchNames(s.Name(), count, time.Now())
	return s.fork(ctx, forkPlan{names: names, awake: awake, ttl: ttl, branches: true})
}

func branchChanges(ctx context.Context, b *Sandbox, container string, limit int) (list []Change, more bool, err error) {
	err = inner(b).ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, truncated, err := agent.Changes(ctx, container, limit)
		more = truncated || len(found) > limit
		for _, c := range found[:min(len(found), limit)] {
			list = append(list, Change{Path: c.Path, Change: c.Kind, Ignored: c.Ignored})
		}
		return err
	})
	return list, more, err
}

func keepBranch(ctx context.Context, branch *Sandbox, expires time.Time) error {
	s := inner(branch)
	return s.transition(ctx, func(ctx context.Context, inst *instance) error {
		if err := s.update(func(r *record) { r.Provisional, r.Expires = false, expires }); err != nil || inst == nil {
			return err
		}
		s.m.setExpendable(inst.vm, false)
		if inst.track = false; !inst.paused {
			s.m.logErr("stop tracking changes", inst.ask(ctx, inst.agent.StopTracking))
		}
		return nil
	})
}

// promotionLabel marks the checkpoint that undoes a promotion.
const promotionLabel = "before-promote"

// promote is a rewind to another sandbox's present. The name, ports and checkpoints never leave s, so there is no
// instant at which they lead nowhere.
func (s *sandbox) promote(ctx context.Context, winner *Sandbox) (checkpoint string, _ error) {
	err := s.transition(ctx, func(ctx context.Context, inst *instance) error {
		pending, err := s.checkpoint(ctx, inst, history.Record{Label: promotionLabel, Automatic: true})
		if err != nil {
			return err
		}
		undo, _ := pending(ctx, false) // only a wait can fail
		checkpoint = undo.ID
		source, from, err := inner(winner).capture(ctx, nil)
		if err != nil {
			return err
		}
		defer source.Release()
		successor, err := source.consumeOne(s.policy)
		if err != nil {
			return err
		}
		r := s.record()
		r.State, r.Generation = Running, from.Generation+1
		return s.replace(ctx, successor, r)
	}, Running, Paused)
	return checkpoint, err
}
