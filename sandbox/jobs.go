package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

// Jobs describes every job without its result, oldest first. Of those that have ended, the last 100 attached explores,
// detached explores and commands each are kept, and fewer of those on a cluster.
func (m *Manager) Jobs() []Job {
	list := []Job{}
	for _, job := range m.jobs.All() {
		list = append(list, job.Summary())
	}
	return list
}

// onJob is a call on the job that has an id, or the only one whose id starts so. It returns the job as it is
// afterwards.
func (m *Manager) onJob(ctx context.Context, id string, call func(context.Context, *jobs.Job) error) (Job, error) {
	return within(ctx, m, func(ctx context.Context) (Job, error) {
		job, err := m.jobs.Find(id)
		if err == nil {
			err = call(ctx, job)
		}
		if err != nil {
			return Job{}, err
		}
		return job.Describe(), nil
	})
}

// Job describes a job as it is now. As everywhere, the start of its id will do.
func (m *Manager) Job(id string) (Job, error) {
	return m.onJob(context.Background(), id, func(context.Context, *jobs.Job) error { return nil })
}

// WaitJob describes a job once it has ended. The end of ctx does nothing to the job.
func (m *Manager) WaitJob(ctx context.Context, id string) (Job, error) {
	return m.onJob(ctx, id, func(ctx context.Context, job *jobs.Job) error { return job.Await(ctx, nil) })
}

// CancelJob kills a job's commands, or those of one branch, and returns once their outcomes and patches are kept.
// The best of the branches that had finished still wins a canceled explore, but is not promoted.
func (m *Manager) CancelJob(ctx context.Context, id, branch string) (Job, error) {
	return m.onJob(ctx, id, func(ctx context.Context, job *jobs.Job) error {
		if branch == "" {
			job.Cancel()
			return job.Await(ctx, nil)
		}
		b, err := job.Summary().Branch(branch)
		if err := cmp.Or(err, refuseDelegated(job, "it can be canceled only as a whole")); err != nil {
			return err
		}
		job.Command(b.Index - 1).Cancel()
		return job.Await(ctx, func(j *Job) bool { return j.Branches[b.Index-1].State == types.BranchFinished })
	})
}

// KeepBranch has a running explore keep a branch, whoever wins.
func (m *Manager) KeepBranch(id, branch string) (Job, error) {
	return m.onJob(context.Background(), id, func(_ context.Context, job *jobs.Job) error {
		b, err := job.Summary().Branch(branch)
		if err := cmp.Or(err, refuseDelegated(job, "which ones stay is settled at its start")); err != nil {
			return err
		}
		job.Update(func(j *Job) {
			// Once the last has finished, the explore may already be removing it.
			b.Keep = b.Keep ||
				slices.ContainsFunc(j.Branches, func(b JobBranch) bool { return b.State != types.BranchFinished })
			j.Branches[b.Index-1].Keep = b.Keep
		})
		if !b.Keep {
			return fault.New(fault.WrongState, "job %s has already decided which branches stay", job.ID())
		}
		return job.Save()
	})
}

// RemoveJob deletes what is kept of a job that has ended. The sandboxes that it kept stay.
func (m *Manager) RemoveJob(id string) error {
	return m.do(context.Background(), func(context.Context) error {
		job, err := m.jobs.Find(id)
		if err != nil {
			return err
		}
		return m.jobs.Remove(job)
	})
}

// onCommand is a call on a detached command, or on the body of a branch.
func (m *Manager) onCommand(ctx context.Context, id, branch string,
	call func(context.Context, *jobs.Command, JobBranch) error) error {
	return m.do(ctx, func(ctx context.Context) error {
		job, err := m.jobs.Find(id)
		if err != nil {
			return err
		}
		b, about := JobBranch{Index: 1}, job.Summary()
		if about.Kind == types.ExploreJob || branch != "" {
			if b, err = about.Branch(branch); err != nil {
				return err
			}
		}
		if about.State != types.JobRunning {
			b.State = types.BranchFinished
		}
		return call(ctx, job.Command(b.Index-1), b)
	})
}

// JobLogs writes the last 4 to 8 MiB of the output of a detached command, or of one branch of an explore.
func (m *Manager) JobLogs(ctx context.Context, id string, options JobLogOptions) error {
	return m.onCommand(ctx, id, options.Branch, func(ctx context.Context, c *jobs.Command, _ JobBranch) error {
		return c.Replay(ctx, options.Follow, options.Stdout, options.Stderr)
	})
}

// JobPatch writes what Sandbox.Patch gave for a branch when its body ended, or what it gives now if that is running.
// A patch over 64 MiB is not kept, and nor is that of an attached explore's branch that changed no file.
func (m *Manager) JobPatch(ctx context.Context, id, branch string, w io.Writer) error {
	return m.onCommand(ctx, id, branch, func(ctx context.Context, c *jobs.Command, b JobBranch) error {
		switch s := m.sandboxes.ByName(b.Name); {
		case b.Name == "":
			return fault.New(fault.Invalid, "job %s is a command, and has no patch; ask its sandbox for a diff", id)
		case b.State == types.BranchRunning && s != nil:
			return s.Patch(ctx, DiffOptions{}, w)
		}
		return c.Patch(w)
	})
}

// resumeJobs carries on what the last process left running, or records that it is lost.
func (m *Manager) resumeJobs() {
	for _, job := range m.jobs.Running() {
		var err error
		switch about := job.Summary(); {
		case about.Kind == types.CommandJob:
			m.resumeCommand(job)
		case about.Detached:
			err = m.resumeExplore(job)
		default:
			err = errors.New(
				"kosa8 ended while the job ran, and the branches of an attached explore do not outlast that",
			)
		}
		if err != nil {
			m.loseJob(job, err)
		}
	}
}

func (m *Manager) loseJob(job *jobs.Job, why error) {
	m.logErr("store a job", job.End(types.JobLost, nil, func(j *Job) {
		j.Error = why.Error()
		for i := range j.Branches {
			if b := &j.Branches[i]; b.State != types.BranchFinished {
				b.State, b.Verdict = types.BranchFinished, types.JobLost
			}
		}
	}))
}

// ownsBranches reports whether a job that was left running will look after its branches.
func (m *Manager) ownsBranches(id string) bool {
	job, err := m.jobs.Find(id)
	return err == nil && job.Detached() && !job.Ended()
}

// orRemoved returns the sandbox that has an id, or else one on which every call fails with not_found.
func (m *Manager) orRemoved(id, name string) *sandbox {
	s := m.sandboxes.ByID(id)
	if s == nil {
		s = m.newSandbox(id, record{Name: name, State: Stopped}, offline)
		s.gone = true
		s.cancel(errRemoved(name))
	}
	return s
}

// Activity describes every sandbox with what it uses of the host, oldest first. It asks nothing of the guests.
func (m *Manager) Activity() []Activity {
	list := []Activity{}
	for _, s := range m.all() {
		a := Activity{Info: s.Info()}
		if _, inst := s.view(); inst != nil {
			a.Usage, a.CPUMS = inst.usage()
		}
		list = append(list, a)
	}
	return list
}
