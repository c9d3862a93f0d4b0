package client

import (
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
)

func init() {
	delegate.HomeOfClient = func(c any) delegate.Home { return delegator{c.(*Client)} }
}

// A delegator implements delegate.Home, which documents its methods.
type delegator struct{ c *Client }

func (h delegator) Begin(ctx context.Context, sandbox string, candidates []types.Candidate,
	options types.ExploreOptions, detached bool) (delegate.Delegation, error) {
	request := wire.DelegateRequest{ExploreRequest: wire.NewExploreRequest(candidates, options), Detached: detached}
	return withImage(ctx, h.c, &request.Image, &request.Registry, func() (delegate.Delegation, error) {
		return transfer(ctx, h.c, wire.Delegate, sandbox, request, streams{progress: options.Registry.Progress})
	})
}

func (h delegator) Attend(ctx context.Context, job string, toEnd bool) error {
	return only(call(ctx, h.c, wire.AttendJob, job, wire.AttendRequest{ToEnd: toEnd}))
}

func (h delegator) ExportOrigin(ctx context.Context, job, since string, w io.Writer) error {
	return only(transfer(ctx, h.c, wire.ExportOrigin, job, wire.SinceRequest{Since: since}, streams{stdout: w}))
}

func (h delegator) Started(ctx context.Context, job string, started delegate.Started) error {
	return only(call(ctx, h.c, wire.StartBranches, job, started))
}

func (h delegator) Report(ctx context.Context, job string, report delegate.Report, logs delegate.Logs) error {
	input := streams{inputs: []producer{logs[0], logs[1], logs[2]}}
	return only(transfer(ctx, h.c, wire.ReportBranch, job, report, input))
}

func (h delegator) Settle(ctx context.Context, job string, ending delegate.Ending) ([]int, error) {
	return call(ctx, h.c, wire.SettleJob, job, ending)
}

func (h delegator) Deliver(ctx context.Context, job string, index int, difference io.Reader) error {
	input := streams{inputs: []producer{from(difference)}}
	return only(transfer(ctx, h.c, wire.DeliverBranch, job, wire.IndexRequest{Index: index}, input))
}

func (h delegator) Conclude(ctx context.Context, job string, ending delegate.Ending) (Job, error) {
	return call(ctx, h.c, wire.ConcludeJob, job, ending)
}
