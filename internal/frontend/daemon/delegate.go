package daemon

import (
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
)

func (s *server) delegateRoutes() {
	home := delegate.HomeOfManager(s.manager)
	handle(s, wire.Delegate, func(c *call, r wire.DelegateRequest) (delegate.Delegation, error) {
		candidates, err := c.prepareExplore(&r.ExploreRequest)
		if r.CallsBack() {
			err = types.ErrDetachedFunction
		}
		if err != nil {
			return delegate.Delegation{}, err
		}
		return home.Begin(c.ctx, c.name, candidates, r.ExploreOptions, r.Detached)
	})
	handle(s, wire.AttendJob, func(c *call, r wire.AttendRequest) (none, error) {
		return none{}, home.Attend(c.ctx, c.name, r.ToEnd)
	})
	handle(s, wire.ExportOrigin, func(c *call, r wire.SinceRequest) (none, error) {
		return c.produce(func(w io.Writer) error { return home.ExportOrigin(c.ctx, c.name, r.Since, w) })
	})
	handle(s, wire.StartBranches, func(c *call, r delegate.Started) (none, error) {
		return none{}, home.Started(c.ctx, c.name, r)
	})
	handle(s, wire.ReportBranch, func(c *call, r delegate.Report) (none, error) {
		var logs delegate.Logs
		for i := range logs {
			logs[i] = func(w io.Writer) error {
				_, err := io.Copy(w, c.stream.input.part(i))
				return err
			}
		}
		return none{}, home.Report(c.ctx, c.name, r, logs)
	})
	handle(s, wire.SettleJob, func(c *call, r delegate.Ending) ([]int, error) {
		wanted, err := home.Settle(c.ctx, c.name, r)
		return append([]int{}, wanted...), err
	})
	handle(s, wire.DeliverBranch, func(c *call, r wire.IndexRequest) (none, error) {
		return none{}, home.Deliver(c.ctx, c.name, r.Index, c.stream.input.part(0))
	})
	handle(s, wire.ConcludeJob, func(c *call, r delegate.Ending) (types.Job, error) {
		return home.Conclude(c.ctx, c.name, r)
	})
}
