package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

func (s *sandbox) Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error) {
	if err := explore.Check(candidates, options); err != nil {
		return nil, err
	}
	return within(ctx, s.m, func(ctx context.Context) (*ExploreResult, error) {
		defer s.m.pacer.Work()()
		e, release, err := s.startExplore(ctx, false, candidates, options)
		if err != nil {
			return nil, err
		}
		defer release()
		return e.Run(ctx)
	})
}

func (s *sandbox) StartExplore(ctx context.Context, candidates []Candidate, options ExploreOptions) (Job, error) {
	if err := explore.CheckDetached(candidates, options); err != nil {
		return Job{}, err
	}
	return within(ctx, s.m, func(ctx context.Context) (Job, error) {
		e, release, err := s.startExplore(ctx, true, candidates, options)
		if err != nil {
			return Job{}, err
		}
		defer s.m.runDetached(e, release)
		return e.Job().Summary(), nil
	})
}

// startExplore forks the branches. Their image is pinned until release is called.
func (s *sandbox) startExplore(ctx context.Context, detached bool, candidates []Candidate,
	options ExploreOptions) (_ *explore.Exploration, release func(), err error) {
	img := fetched{unpin: func() {}}
	if options.Image != "" {
		if img, err = s.m.fetch(ctx, options.Image, options.Registry); err != nil {
			return nil, nil, err
		}
		options.Image = img.Digest // a tag may have moved by the time that the job is resumed
	}
	e, err := explore.Start(ctx, s.exploreHost(img), s.m.jobs, detached, candidates, options)
	if err != nil {
		img.unpin()
	}
	return e, img.unpin, err
}

func (m *Manager) resumeExplore(job *jobs.Job) error {
	var plan explore.Plan
	if err := job.Read(jobs.PlanName, &plan); err != nil {
		return err
	}
	img := fetched{unpin: func() {}}
	if digest := plan.Options.Image; digest != "" {
		stored, err := m.images.Lookup(digest)
		if err != nil {
			return err
		}
		img = fetched{stored, shownName(stored), m.imagePool.Pin(digest)}
	}
	host := m.orRemoved(job.SandboxID(), job.Summary().Sandbox).exploreHost(img)
	e, err := explore.Resume(host, job, plan, func(id, name string) *Sandbox { return m.orRemoved(id, name).handle })
	if err != nil {
		img.unpin()
		return err
	}
	if job.Delegated() {
		m.supervise(e.Delegated())
	} else {
		m.runDetached(e, img.unpin)
	}
	return nil
}

func (m *Manager) runDetached(e *explore.Exploration, release func()) {
	m.jobRunners.Go(func() {
		defer release()
		if _, err := e.Run(context.Background()); !errors.Is(err, explore.ErrSuspended) {
			m.logErr("finish job "+e.Job().ID(), err)
		}
	})
}

func (s *sandbox) exploreHost(img fetched) explore.Host {
	m := s.m
	host := explore.Host{
		Parent: s.handle, GuestTimeout: guestTimeout,
		Fork: s.forkBranches, Changes: branchChanges, Lines: s.branchLines, Keep: keepBranch, Promote: s.promote,
		Harm: branchHarm, Run: runTask, Within: m.do, Closing: func() bool { return m.ctx.Err() != nil },
		Remove: func(branch *Sandbox) { m.reap(inner(branch)) },
		Sync: func(ctx context.Context, branch *Sandbox) error {
			sync := func(ctx context.Context, agent *guest.Client) error { return agent.Sync(ctx) }
			return inner(branch).ask(ctx, sync)
		},
		Revived: func(ctx context.Context, branch *Sandbox) error {
			_, err := inner(branch).revived(ctx)
			return err
		},
	}
	if img.Digest != "" {
		host.StartContainer = func(ctx context.Context, branch *Sandbox) (string, error) {
			return within(ctx, m, func(ctx context.Context) (string, error) {
				_, id, err := inner(branch).startContainer(ctx, img, Command{Dir: guest.Workspace})
				return id, err
			})
		}
	}
	return host
}

func (s *sandbox) forkBranches(ctx context.Context, job string, labels []string, awake int,
	ttl time.Duration) (*ForkResult, error) {
	names := registry.BranchNames(s.Name(), len(labels), time.Now())
	return s.fork(ctx, forkPlan{names: names, awake: awake, ttl: ttl, job: job, labels: labels})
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
