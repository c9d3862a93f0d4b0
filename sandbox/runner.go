package sandbox

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// A runner implements delegate.Runner, which documents its methods. It trusts an origin as its own home does.
type runner struct {
	m      *Manager
	origin *snapshot.Snapshot
	parent *sandbox
}

func (r *runner) Receive(ctx context.Context, in io.Reader) error {
	return r.m.do(ctx, func(ctx context.Context) error {
		key := snapshot.Key{Namespace: snapshot.Snapshots, Name: registry.NewID()}
		_, err := r.m.chunks.Import(ctx, key, in, snapshot.ImportOptions{
			Base: r.origin,
			Vet: func(blobs map[string][]byte, sizes map[string]int64) error {
				_, err := vetSnapshot(func(name string) []byte { return blobs[name] }, sizes)
				return err
			},
		})
		if err != nil {
			return err
		}
		defer r.m.removeStored(key)
		next, err := r.m.chunks.Get(key)
		if err != nil {
			return err
		}
		if r.origin != nil {
			err = r.origin.Close()
		}
		r.origin = next
		return err
	})
}

func (r *runner) Restore(ctx context.Context, name string) error {
	m := r.m
	_, err := m.make(ctx, "restore", name, func(ctx context.Context, name string, _ *stopwatch) (*Sandbox, error) {
		about, err := validateSnapshot(r.origin)
		if err != nil {
			return nil, err
		}
		about.Rules.HostPorts = nil // they meant its home's
		policy, err := about.Rules.Compile()
		if err != nil {
			return nil, err
		}
		source, err := m.loadSnapshot(ctx, r.origin, r.origin, about)
		if err != nil {
			return nil, err
		}
		defer source.Release()
		inst, err := source.consumeOne(policy)
		if err != nil {
			return nil, err
		}
		s := m.newSandbox(registry.NewID(), record{
			spec: about.spec, Name: name, Generation: about.Generation, Created: time.Now(), State: Paused,
		}, policy)
		if err := s.begin(ctx, inst); err != nil {
			s.discard(inst)
			return nil, err
		}
		m.sandboxes.Add(s)
		r.parent = s
		return s.handle, nil
	})
	return err
}

func (r *runner) Try(ctx context.Context, name string, c Candidate,
	options ExploreOptions) (report delegate.Report, branch delegate.Branch, _ error) {
	m := r.m
	err := m.do(ctx, func(ctx context.Context) (err error) {
		img := fetched{unpin: func() {}}
		if options.Image != "" {
			if img, err = m.fetch(ctx, options.Image, RegistryOptions{}); err != nil {
				return err
			}
		}
		defer img.unpin()
		host, tried := r.parent.exploreHost(img), triedBranch{origin: r.origin}
		host.Lines = r.lines
		host.Fork = func(ctx context.Context, job string, labels []string, _ int,
			_ time.Duration) (forked *ForkResult, err error) {
			plan := forkPlan{names: registry.Exactly(name), awake: 1, job: job, labels: labels}
			if forked, err = r.parent.fork(ctx, plan); err != nil {
				return nil, err
			}
			// This home's gateway may have another authority than the guest knows.
			tried.sandbox = inner(forked.Sandboxes[0].Sandbox)
			if record, inst := tried.view(); inst != nil {
				err = inst.trustGateway(ctx, &record)
			}
			return forked, err
		}
		options.KeepAll = true
		e, err := explore.Start(ctx, host, m.jobs, false, []Candidate{c}, options)
		if err == nil {
			_, err = e.Run(ctx)
			m.logErr("remove a job", m.jobs.Remove(e.Job()))
		}
		if err != nil {
			tried.Remove()
			return err
		}
		_ = tried.Pause(ctx) // one that has crashed says so in its outcome
		report, branch = e.Report(), tried
		return nil
	})
	return report, branch, err
}

// lines compares a branch with a short-lived sibling, since the parent never runs.
func (r *runner) lines(ctx context.Context, b *Sandbox, changed []Change, more bool) (added, removed int, _ error) {
	if !more && !slices.ContainsFunc(changed, func(c Change) bool { return !c.Ignored }) {
		return 0, 0, nil
	}
	forked, err := r.parent.fork(ctx, forkPlan{names: registry.GivenOrRandom(""), awake: 1})
	if err != nil {
		return 0, 0, err
	}
	untouched := inner(forked.Sandboxes[0].Sandbox)
	defer r.m.reap(untouched)
	return untouched.branchLines(ctx, b, changed, more)
}

func (r *runner) Close() (err error) {
	for _, s := range r.m.all() {
		err = errors.Join(err, s.remove())
	}
	if r.origin != nil {
		err = errors.Join(err, r.origin.Close())
	}
	return err
}

type triedBranch struct {
	*sandbox
	origin *snapshot.Snapshot
}

func (b triedBranch) Export(ctx context.Context, w io.Writer) error {
	return b.m.do(ctx, func(ctx context.Context) error { return b.exportBranch(ctx, b.origin, w) })
}

func (b triedBranch) Remove() {
	if b.sandbox != nil {
		b.m.reap(b.sandbox)
	}
}
