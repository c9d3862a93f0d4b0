package sandbox

import (
	"cmp"
	"context"
	"io"
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
	"github.com/kosa8-vmm/kosa8/internal/workspace/ledger"
)

func (s *sandbox) Apply(ctx context.Context, dir string, options ApplyOptions) ([]Change, error) {
	result, err := s.ApplyWith(ctx, dir, ApplyRequest{All: options.All, DryRun: options.DryRun})
	return result.Changes, err
}

func (s *sandbox) ApplyWith(ctx context.Context, dir string, request ApplyRequest) (ApplyResult, error) {
	return folder.Apply(ctx, s, dir, request)
}

func (s *sandbox) Sync(ctx context.Context, dir string, options SyncOptions) (SyncResult, error) {
	return folder.Sync(ctx, s, dir, options)
}

// The rest of this file is folder.Sandbox, which the daemon offers too. It is no part of the public Sandbox.

// line names the sandbox that was created or restored, and all its descendants.
func (s *sandbox) line() string { return s.record().LineOf(s.id) }

func (m *Manager) hasLine(line string) bool {
	return slices.ContainsFunc(m.sandboxes.All(), func(s *sandbox) bool { return s.line() == line })
}

// forgetLine deletes what a line has applied, if none of it is left.
func (m *Manager) forgetLine(line string) {
	m.logErr("remove a ledger", m.ledgers.Forget(line, func() bool { return m.hasLine(line) }))
}

func (s *sandbox) withLedger(ctx context.Context, dir string, use func(context.Context, *ledger.Ledger) error) error {
	return s.m.do(ctx, func(ctx context.Context) error {
		l, err := s.m.ledgers.Open(ctx, s.record().Lineage, s.id, dir)
		if err != nil {
			return err
		}
		defer l.Close()
		return use(ctx, l)
	})
}

func (s *sandbox) Origin(ctx context.Context, dir string) (types.Origin, error) {
	r := s.record()
	origin := types.Origin{Dir: r.CopiedFrom, Exclude: append([]string{}, r.Exclude...)}
	err := s.withLedger(ctx, cmp.Or(dir, r.CopiedFrom), func(_ context.Context, l *ledger.Ledger) error {
		origin.Applies = l.Count
		return fault.Cause(s.ctx)
	})
	return origin, err
}

func (s *sandbox) Survey(ctx context.Context, fingerprint string, w io.Writer) error {
	return s.stream(
		ctx,
		func(ctx context.Context, agent *guest.Client) error { return agent.Survey(ctx, fingerprint, w) },
	)
}

func (s *sandbox) Update(ctx context.Context, request types.UpdateRequest, changes io.Reader) error {
	updated := func(r record) record {
		r.CopiedFrom, r.Exclude = cmp.Or(r.CopiedFrom, request.Folder), folder.AddPatterns(r.Exclude, request.Exclude)
		return r
	}
	before := s.record()
	after := updated(before)
	err := folder.CheckExclude(after.Exclude)
	if err == nil {
		err = s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
			return agent.Update(ctx, uint64(time.Now().UnixNano()), changes)
		})
	}
	if err != nil || after.CopiedFrom == before.CopiedFrom && slices.Equal(after.Exclude, before.Exclude) {
		return err
	}
	return s.change(context.WithoutCancel(ctx), func(context.Context, *instance) error {
		return s.update(func(r *record) { *r = updated(*r) })
	})
}

func (s *sandbox) Handover(ctx context.Context, r types.HandoverRequest, wanted workspace.Wanted,
	use func(*workspace.ChangeSet) (applied bool, _ error)) error {
	return s.withLedger(ctx, r.Folder, func(ctx context.Context, l *ledger.Ledger) error {
		return l.Handover(
			r,
			wanted,
			func(scope workspace.Scope, wanted workspace.Wanted) (*workspace.ChangeSet, error) {
				return s.changes(ctx, query{all: r.All, scope: scope, wanted: wanted})
			},
			use,
		)
	})
}
