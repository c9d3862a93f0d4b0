package daemon

import (
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func (s *server) changeRoutes() {
	handle(s, wire.Diff, func(c *call, o sandbox.DiffOptions) ([]sandbox.Change, error) {
		return c.box.Diff(c.ctx, o)
	})
	handle(s, wire.Patch, func(c *call, o sandbox.DiffOptions) (none, error) {
		return c.produce(func(w io.Writer) error { return c.box.Patch(c.ctx, o, w) })
	})
	handle(s, wire.Changes, func(c *call, o sandbox.DiffOptions) (none, error) {
		return c.produce(func(w io.Writer) error { return c.box.ExportChanges(c.ctx, o, w) })
	})
	handle(s, wire.Compare, func(c *call, r wire.CompareRequest) (sandbox.Comparison, error) {
		if r.SendPatch && c.stream == nil {
			return sandbox.Comparison{}, errNeedsStream("patch")
		} else if r.SendPatch {
			r.Patch = c.stream.output(wire.KindOutput)
		}
		return c.box.Compare(c.ctx, r.CompareOptions)
	})
	handle(s, wire.Origin, func(c *call, r wire.OriginRequest) (types.Origin, error) {
		return c.folder().Origin(c.ctx, r.Folder)
	})
	handle(s, wire.Handover, handOver)
	handle(s, wire.Survey, func(c *call, r wire.SurveyRequest) (none, error) {
		return c.produce(func(w io.Writer) error { return c.folder().Survey(c.ctx, r.Fingerprint, w) })
	})
	handle(s, wire.Update, func(c *call, r types.UpdateRequest) (none, error) {
		return none{}, c.folder().Update(c.ctx, r, c.stream.input.part(0))
	})
}

// folder returns the side of the call's sandbox that faces a host folder.
func (c *call) folder() folder.Sandbox { return types.Implementation(c.box).(folder.Sandbox) }

func handOver(c *call, r types.HandoverRequest) (none, error) {
	wanted, err := workspace.ReadWanted(c.stream.input.part(0))
	if err != nil {
		return none{}, err
	}
	return none{}, c.folder().Handover(c.ctx, r, wanted, func(set *workspace.ChangeSet) (bool, error) {
		if err := set.Send(c.stream.output(wire.KindOutput)); err != nil {
			return false, err
		}
		answer, err := io.ReadAll(io.LimitReader(c.stream.input.part(1), int64(len(wire.Applied))))
		return string(answer) == wire.Applied, err
	})
}
