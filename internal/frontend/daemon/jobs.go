package daemon

import (
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func (s *server) jobRoutes() {
	m := s.manager
	handle(s, wire.StartExplore, func(c *call, r wire.ExploreRequest) (sandbox.Job, error) {
		if r.CallsBack() {
			return sandbox.Job{}, types.ErrDetachedFunction
		}
		candidates, err := c.prepareExplore(&r)
		if err != nil {
			return sandbox.Job{}, err
		}
		return c.box.StartExplore(c.ctx, candidates, r.ExploreOptions)
	})
	handle(s, wire.Jobs, func(*call, none) ([]sandbox.Job, error) { return m.Jobs(), nil })
	handle(s, wire.GetJob, func(c *call, _ none) (sandbox.Job, error) { return m.Job(c.name) })
	handle(s, wire.WaitJob, func(c *call, _ none) (sandbox.Job, error) { return m.WaitJob(c.ctx, c.name) })
	handle(s, wire.CancelJob, func(c *call, r wire.BranchRequest) (sandbox.Job, error) {
		return m.CancelJob(c.ctx, c.name, r.Branch)
	})
	handle(s, wire.KeepBranch, func(c *call, r wire.BranchRequest) (sandbox.Job, error) {
		return m.KeepBranch(c.name, r.Branch)
	})
	handle(s, wire.RemoveJob, func(c *call, _ none) (none, error) { return none{}, m.RemoveJob(c.name) })
	handle(s, wire.JobLogs, func(c *call, o sandbox.JobLogOptions) (none, error) {
		o.Stdout, o.Stderr = c.stream.output(wire.KindOutput), c.stream.output(wire.KindStderr)
		return none{}, m.JobLogs(c.ctx, c.name, o)
	})
	handle(s, wire.JobPatch, func(c *call, r wire.BranchRequest) (none, error) {
		return c.produce(func(w io.Writer) error { return m.JobPatch(c.ctx, c.name, r.Branch, w) })
	})
	handle(s, wire.Activity, func(*call, none) ([]sandbox.Activity, error) { return m.Activity(), nil })
}
