package sandbox

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

func init() {
	delegate.HomeOfManager = func(m any) delegate.Home { return delegator{m.(*Manager)} }
	delegate.RunnerOfManager = func(m any) delegate.Runner { return &runner{m: m.(*Manager)} }
}

// patience is how long a delegated job waits for its caller to come back.
const patience = 30 * time.Second

// A delegator implements delegate.Home, which documents its methods.
type delegator struct{ m *Manager }

func (h delegator) Begin(ctx context.Context, name string, candidates []Candidate, options ExploreOptions,
	detached bool) (delegate.Delegation, error) {
	m := h.m
	return within(ctx, m, func(ctx context.Context) (begun delegate.Delegation, _ error) {
		parent, err := m.Get(name)
		if err == nil {
			err = explore.CheckDelegated(candidates, options)
		}
		if err != nil {
			return begun, err
		}
		if options.Image != "" {
			img, err := m.fetch(ctx, options.Image, options.Registry)
			if err != nil {
				return begun, err
			}
			defer img.unpin()
			begun.Image, options.Image = img.Digest, ""
		}
		taken := func(name string) bool { return m.sandboxes.ByName(name) != nil }
		names, err := registry.BranchNames(name, len(candidates), time.Now())(taken)
		if err != nil {
			return begun, err
		}
		d, err := explore.Delegate(inner(parent).exploreHost(fetched{}), m.jobs, detached, names, candidates, options)
		if err != nil {
			return begun, err
		}
		warning, err := inner(parent).storeOrigin(ctx, d.Job(), &begun)
		if err != nil {
			return begun, errors.Join(err, d.Job().Discard())
		}
		d.Ready(warning)
		m.supervise(d)
		begun.Job = d.Job().Summary()
		begun.Keep, begun.KeepBest = d.Wanted()
		return begun, nil
	})
}

// supervise ends a job whose caller has gone, and clears up after any.
func (m *Manager) supervise(d *explore.Delegated) {
	job := d.Job()
	m.delegated.Store(job.ID(), d)
	m.jobRunners.Go(func() {
		defer m.delegated.Delete(job.ID())
		for m.ctx.Err() == nil && !job.Ended() {
			tick, cancel := context.WithTimeout(m.ctx, housekeepingInterval)
			if job.Await(tick, nil) != nil && d.Unattended() > patience {
				gone := delegate.Ending{Failure: "the command that ran its branches elsewhere has gone"}
				m.logErr("end a job", d.Conclude(m.ctx, gone))
			}
			cancel()
		}
		if !job.Ended() && !job.Detached() {
			m.logErr("end a job", d.Conclude(m.ctx, delegate.Ending{Abandon: true, Failure: errClosed.Error()}))
		}
		m.trimOrigins(keptOrigins)
	})
}

func (h delegator) on(ctx context.Context, id string, call func(context.Context, *explore.Delegated) error) error {
	return h.m.do(ctx, func(ctx context.Context) error {
		job, err := h.m.jobs.Find(id)
		if err != nil {
			return err
		}
		if d, running := h.m.delegated.Load(job.ID()); running {
			return call(ctx, d.(*explore.Delegated))
		} else if job.Ended() {
			return explore.ErrEnded(job)
		}
		return fault.New(fault.Invalid, "job %s is not delegated", job.ID())
	})
}

func (h delegator) Attend(ctx context.Context, job string, toEnd bool) error {
	return h.on(ctx, job, func(ctx context.Context, d *explore.Delegated) error { return d.Attend(ctx, toEnd) })
}

func (h delegator) ExportOrigin(ctx context.Context, job, since string, w io.Writer) error {
	return h.on(ctx, job, func(ctx context.Context, d *explore.Delegated) error {
		return h.m.exportOrigin(ctx, d.Job().ID(), since, w)
	})
}

func (h delegator) Started(ctx context.Context, job string, started delegate.Started) error {
	return h.on(ctx, job, func(_ context.Context, d *explore.Delegated) error {
		for _, index := range started.Indexes {
			if err := d.Start(index, started.Node); err != nil {
				return err
			}
		}
		return nil
	})
}

func (h delegator) Report(ctx context.Context, job string, report delegate.Report, logs delegate.Logs) error {
	return h.on(ctx, job, func(_ context.Context, d *explore.Delegated) error { return d.Report(report, logs) })
}

func (h delegator) Settle(ctx context.Context, job string, ending delegate.Ending) (wanted []int, _ error) {
	err := h.on(ctx, job, func(_ context.Context, d *explore.Delegated) (err error) {
		wanted, err = d.Settle(ending)
		return err
	})
	return wanted, err
}

func (h delegator) Deliver(ctx context.Context, job string, index int, difference io.Reader) error {
	return h.on(ctx, job, func(ctx context.Context, d *explore.Delegated) error {
		return d.Deliver(index, func(o Outcome) (*Sandbox, error) { return h.m.adopt(ctx, d.Job(), o, difference) })
	})
}

func (h delegator) Conclude(ctx context.Context, job string, ending delegate.Ending) (ended Job, _ error) {
	err := h.on(ctx, job, func(ctx context.Context, d *explore.Delegated) error {
		err := d.Conclude(ctx, ending)
		ended = d.Job().Describe()
		return err
	})
	return ended, err
}

// refuseDelegated is for what only a branch on this host can be asked.
func refuseDelegated(job *jobs.Job, remedy string) error {
	if job.Delegated() && !job.Ended() {
		return fault.New(fault.WrongState, "the branches of job %s run on other hosts; %s", job.ID(), remedy)
	}
	return nil
}
