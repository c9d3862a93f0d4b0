package client

import (
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
)

// StartExplore is Explore as a job that needs no caller, and returns once the branches are forked. The job goes on
// when the daemon is stopped and started. It takes no function: no Func, Score, Events or Log.
func (s *Sandbox) StartExplore(ctx context.Context, candidates []Candidate, options ExploreOptions) (Job, error) {
	request := exploreRequest(candidates, options)
	if request.CallsBack() || options.Events != nil {
		return Job{}, typed(types.ErrDetachedFunction)
	}
	return withImage(ctx, s.client, &request.Image, &request.Registry, func() (Job, error) {
		return transfer(
			ctx,
			s.client,
			wire.StartExplore,
			s.Name(),
			request,
			streams{progress: options.Registry.Progress},
		)
	})
}

// Jobs describes every explore and detached command without its result, oldest first.
func (c *Client) Jobs(ctx context.Context) ([]Job, error) {
	return call(ctx, c, wire.Jobs, "", wire.None{})
}

// Job describes a job as it is now. As everywhere, the start of its id will do.
func (c *Client) Job(ctx context.Context, id string) (Job, error) {
	return call(ctx, c, wire.GetJob, id, wire.None{})
}

// WaitJob describes a job once it has ended. The end of ctx does nothing to the job.
func (c *Client) WaitJob(ctx context.Context, id string) (Job, error) {
	return call(ctx, c, wire.WaitJob, id, wire.None{})
}

// CancelJob kills a job's commands, or those of the branch with a name, label or index, and returns once their
// outcomes and patches are kept.
func (c *Client) CancelJob(ctx context.Context, id, branch string) (Job, error) {
	return call(ctx, c, wire.CancelJob, id, wire.BranchRequest{Branch: branch})
}

// KeepBranch has a running explore keep a branch, whoever wins.
func (c *Client) KeepBranch(ctx context.Context, id, branch string) (Job, error) {
	return call(ctx, c, wire.KeepBranch, id, wire.BranchRequest{Branch: branch})
}

// RemoveJob deletes what is kept of a job that has ended. The sandboxes that it kept stay.
func (c *Client) RemoveJob(ctx context.Context, id string) error {
	return only(call(ctx, c, wire.RemoveJob, id, wire.None{}))
}

// JobLogs writes the last few MiB of the output of a detached command, or of one branch of an explore.
func (c *Client) JobLogs(ctx context.Context, id string, options JobLogOptions) error {
	return only(transfer(ctx, c, wire.JobLogs, id, options, streams{stdout: options.Stdout, stderr: options.Stderr}))
}

// JobPatch writes a branch's patch: the one that was kept when its body ended, or its present one if that is running.
func (c *Client) JobPatch(ctx context.Context, id, branch string, w io.Writer) error {
	return only(transfer(ctx, c, wire.JobPatch, id, wire.BranchRequest{Branch: branch}, streams{stdout: w}))
}

// Activity describes every sandbox with what it uses of the host, oldest first.
func (c *Client) Activity(ctx context.Context) ([]Activity, error) {
	return call(ctx, c, wire.Activity, "", wire.None{})
}
