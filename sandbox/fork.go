package sandbox

import (
	"cmp"
	"context"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

func (s *sandbox) Fork(ctx context.Context, options ForkOptions) (*ForkResult, error) {
	count := cmp.Or(options.Count, 1)
	if count < 1 || count > types.MaxChildren {
		return nil, fault.New(fault.Invalid,
			"cannot make %d children; a fork makes from 1 to %d", count, types.MaxChildren)
	}
	if err := types.CheckDuration("TTL", options.TTL); err != nil {
		return nil, err
	}
	plan := forkPlan{names: registry.ForkNames(s.Name(), count), awake: count, ttl: options.TTL}
	if options.Prefix != "" {
		plan.names = registry.Numbered(options.Prefix, count)
	}
	return within(ctx, s.m, func(ctx context.Context) (*ForkResult, error) { return s.fork(ctx, plan) })
}

type forkPlan struct {
	names registry.Namer
	awake int // how many children start; the rest stay paused
	ttl   time.Duration
	// job is set for an explore's: they are provisional, track their changes, and go first if memory runs out.
	job    string
	labels []string
}

func (s *sandbox) fork(ctx context.Context, plan forkPlan) (_ *ForkResult, err error) {
	m, watch := s.m, startWatch("fork", s.Name())
	names, err := m.sandboxes.Reserve(plan.names)
	if err != nil {
		return nil, err
	}
	watch.Children = len(names)
	defer func() {
		if err != nil {
			m.sandboxes.Release(names...)
		}
		m.report(watch, err)
	}()
	taken, err := m.makeRoom(int64(len(names)) * childAllowance)
	if err != nil {
		return nil, err
	}
	defer taken()
	watch.lap("admit")
	defer m.pacer.Work()()
	if len(names) >= wideFork {
		s.writeBack(ctx, len(names))
		watch.lap("sync")
	}
	lineage := s.record().Fork(s.id, time.Now())
	source, parent, err := s.capture(ctx, watch)
	if err != nil {
		return nil, err
	}
	defer source.Release()
	instances, err := source.consume(len(names), s.policy)
	if err != nil {
		return nil, err
	}
	watch.lap("clone")

	parent.Lineage = lineage
	children, err := s.beginAll(ctx, plan, parent, names, instances)
	if err != nil {
		return nil, err
	}
	m.sandboxes.Add(children...)
	watch.lap("wake")

	result := &ForkResult{Parent: parent.Name, PauseMS: types.Milliseconds(source.pause)}
	result.DurationMS = types.Milliseconds(time.Since(watch.start))
	if source.unquiesced {
		result.Warning = history.UnquiescedWarning
	}
	for i, child := range children {
		result.Sandboxes = append(result.Sandboxes, Child{
			Name: names[i], IP: netrule.GuestAddr, Ports: ports(child.record().Ports), Sandbox: child.handle,
		})
	}
	return result, nil
}

// beginAll takes the instances over, and starts all the children or none, even if this process dies meanwhile.
func (s *sandbox) beginAll(ctx context.Context, plan forkPlan, parent record, names []string,
	instances []*instance) (_ []*sandbox, err error) {
	ids := make([]string, len(names))
	for i := range ids {
		ids[i] = registry.NewID()
	}
	var together *records.Group
	if len(ids) > 1 && plan.job == "" { // no crash leaves branches whose job has not begun
		together, err = s.m.records.Begin(ids)
	}
	children, born := make([]*sandbox, len(names)), time.Now()
	group, groupCtx := errgroup.WithContext(ctx)
	// More at once would only preempt one another, and starve this process.
	group.SetLimit(2 * runtime.NumCPU())
	for i, name := range names {
		r := record{
			spec: parent.spec, Name: name, Hostname: parent.Hostname, Parent: s.id,
			Generation: parent.Generation + 1, Ports: unbound(parent.Ports),
			CopiedFrom: parent.CopiedFrom, Lineage: parent.Lineage, Membership: together.Membership(),
			Created: born.Add(time.Duration(i)), // keeps siblings in order
			Expires: deadline(plan.ttl, parent.Expires), State: Running,
		}
		if plan.job != "" {
			r.Provisional, r.Job, r.Label, r.Expires = true, plan.job, plan.labels[i], deadline(plan.ttl, time.Time{})
		}
		if i >= plan.awake {
			r.State = Paused
		}
		if children[i] = s.m.newSandbox(ids[i], r, s.policy); err == nil {
			group.Go(func() error { return children[i].begin(groupCtx, instances[i]) })
		}
	}
	if err = cmp.Or(err, group.Wait()); err != nil {
		for i, child := range children {
			child.discard(instances[i])
		}
		s.m.logErr("remove a fork's marker", together.Abandon())
		return nil, err
	}
	together.Complete()
	return children, nil
}

// Each child would repeat the writes that its parent has pending, so the parent of a wide fork does them first if the
// repeats would add up to much. Below that, the wait for the host's disk would cost more than it saves.
const (
	wideFork         = 4
	maxRepeated      = 16 << 20
	writeBackTimeout = 10 * time.Second
)

// writeBack may fail, as in a paused guest or one with an old agent. The children then do the writing.
func (s *sandbox) writeBack(ctx context.Context, children int) {
	ctx, cancel := context.WithTimeout(ctx, writeBackTimeout)
	defer cancel()
	_ = s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.SyncAbove(ctx, maxRepeated/int64(children))
	})
}

// begin starts a child. Its record is written while the guest is busy waking.
func (s *sandbox) begin(ctx context.Context, inst *instance) error {
	s.stateLock.lock() // once installed, a crash can reach it
	defer s.stateLock.unlock()
	r := s.record()
	inst.track = r.Provisional
	if r.State == Running {
		if err := inst.wake(ctx, identity(&r, false)); err != nil {
			return err
		}
	}
	s.m.setExpendable(inst.vm, r.Provisional)
	if err := s.install(inst, r); err != nil || r.State != Running {
		return err
	}
	return inst.awake(ctx)
}

// discard undoes begin, however far that got.
func (s *sandbox) discard(inst *instance) {
	s.cancel(errNoSandbox(s.Name()))
	s.stateLock.lock()
	defer s.stateLock.unlock()
	s.m.logErr("remove a record", s.m.records.Remove(s.id))
	s.stopListening()
	inst.close()
	s.removeParts()
}
