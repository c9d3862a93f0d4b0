package explore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

// ErrSuspended ends the Run of a detached exploration whose host is closing. Resume carries it on.
var ErrSuspended = errors.New("suspended")

// A Plan is what a detached exploration stores at its start. It holds no login.
type Plan struct {
	Options  types.ExploreOptions `json:"options"`
	TTL      time.Duration        `json:"ttl"`
	Branches []plannedBranch      `json:"branches"`
	ForkMS   float64              `json:"fork_ms"`
	Warnings []string             `json:"warnings"`
}

type plannedBranch struct {
	types.Candidate
	Limit     time.Duration `json:"timeout"`
	SandboxID string        `json:"sandbox_id"`
}

func (e *Exploration) plan() Plan {
	plan := Plan{Options: e.ExploreOptions, TTL: e.TTL, ForkMS: e.forkMS, Warnings: e.warnings}
	plan.Options.Registry = types.RegistryOptions{}
	for _, b := range e.branches {
		planned := plannedBranch{Candidate: b.Candidate, Limit: b.Timeout}
		if b.sandbox != nil {
			planned.SandboxID = b.sandbox.Info().ID
		}
		plan.Branches = append(plan.Branches, planned)
	}
	return plan
}

func (b *branch) progressName() string { return fmt.Sprintf("%d.json", b.Outcome.Index) }

// Resume returns the exploration of a job that an earlier process left running. find gives a sandbox by its id, or a
// removed one of that name.
func Resume(host Host, job *jobs.Job, plan Plan, find func(id, name string) *types.Sandbox) (*Exploration, error) {
	about := job.Summary()
	if len(plan.Branches) != len(about.Branches) || plan.Options.MaxConcurrency < 1 {
		return nil, fault.New(fault.Corrupt, "the plan of job %s is damaged", job.ID())
	}
	e := &Exploration{
		ExploreOptions: plan.Options, host: host, job: job, forkMS: plan.ForkMS, warnings: plan.Warnings, resumed: true,
	}
	e.TTL = plan.TTL
	for i, planned := range plan.Branches {
		planned.Timeout = planned.Limit
		b := e.add(planned.Candidate)
		b.Outcome.Name = about.Branches[i].Name
		if err := job.Read(b.progressName(), &b.progress); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if id := cmp.Or(planned.SandboxID, b.SandboxID); id != "" {
			b.sandbox = find(id, b.Outcome.Name)
		}
		b.interrupted = b.Stage
	}
	return e, nil
}

// survive waits for a resumed branch's machine. Without that, an unfinished branch is lost.
func (b *branch) survive(ctx context.Context) {
	err := b.e.host.Revived(ctx, b.sandbox)
	switch {
	case err == nil || b.e.suspended():
		return
	case fault.CodeOf(err) == fault.NotFound:
		if b.Stage != finished {
			b.abort(Canceled, err)
		}
	case b.Stage == finished:
		b.Stopped = true
	case b.Stage == waiting:
		b.abort(Lost, fmt.Errorf("it never ran: %w", err))
	default:
		b.abort(Lost, fmt.Errorf("its processes were lost, and its disk is kept: %w", err))
	}
	b.Stage = finished
}
