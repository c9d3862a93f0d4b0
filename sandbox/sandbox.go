package sandbox

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// A sandbox implements Sandbox. types.SandboxMethods documents its exported methods.
type sandbox struct {
	handle  *Sandbox
	m       *Manager
	id      string
	created time.Time
	policy  *netrule.Policy

	checkpoints *history.List[*memSnapshot]

	ctx       context.Context // ends when removal begins, which cuts short any transition
	cancel    context.CancelCauseFunc
	stateLock chanLock      // held for a whole transition
	ready     chan struct{} // closed once a saved sandbox has resumed, or failed to

	// The state lock guards these.
	listeners []*network.Port // match rec.Ports while there is an instance
	gone      bool

	mu   sync.Mutex
	rec  record    // changed only with the state lock
	inst *instance // likewise; nil unless running or paused
}

// A chanLock is a mutex that a select can wait for.
type chanLock chan struct{}

func (l chanLock) lock()   { l <- struct{}{} }
func (l chanLock) unlock() { <-l }

// newSandbox returns a sandbox that nobody else can see yet, so its maker needs no state lock.
func (m *Manager) newSandbox(id string, r record, policy *netrule.Policy) *sandbox {
	s := &sandbox{m: m, id: id, created: r.Created, policy: policy, rec: r}
	s.stateLock, s.ready = make(chanLock, 1), make(chan struct{})
	s.handle = types.NewSandbox(s)
	s.checkpoints = &history.List[*memSnapshot]{Saves: &m.saves, Cleanups: &m.cleanups, Delete: s.deleteCheckpoint}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	if r.Saved == "" {
		close(s.ready)
	}
	return s
}

func (s *sandbox) Name() string { return s.record().Name }

func (s *sandbox) Keys() (id, name string) { return s.id, s.Name() }

func (s *sandbox) record() record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rec
}

// view returns the record and the instance. A crash shows at once, before a transition has recorded it.
func (s *sandbox) view() (record, *instance) {
	s.mu.Lock()
	r, inst := s.rec, s.inst
	s.mu.Unlock()
	if inst != nil {
		if err := inst.crash(); err != nil {
			r.State, r.Reason = Failed, err.Error()
		}
	}
	return r, inst
}

// transition runs step with the state lock, if the sandbox is in one of the given states (any, if none is given).
// The caller has entered the Manager.
func (s *sandbox) transition(ctx context.Context, step func(context.Context, *instance) error, from ...State) error {
	ctx, cancel := join(ctx, s.ctx)
	defer cancel()
	select {
	case s.stateLock <- struct{}{}:
		defer s.stateLock.unlock()
	case <-ctx.Done():
		return fault.Cause(ctx)
	}
	if s.ctx.Err() != nil {
		return fault.Cause(s.ctx)
	}
	s.recordCrash()
	if r := s.record(); len(from) > 0 && !slices.Contains(from, r.State) {
		return errState(&r)
	}
	return fault.Explain(ctx, step(ctx, s.inst))
}

// change is a call that consists of one transition.
func (s *sandbox) change(ctx context.Context, step func(context.Context, *instance) error, from ...State) error {
	return s.m.do(ctx, func(ctx context.Context) error { return s.transition(ctx, step, from...) })
}

func (s *sandbox) awaitReady(ctx context.Context) error {
	select {
	case <-s.ready:
	case <-s.ctx.Done():
	case <-ctx.Done():
		return fault.Cause(ctx)
	}
	return fault.Cause(s.ctx)
}

// running returns the instance, for calls that need no state lock.
func (s *sandbox) running(ctx context.Context) (*instance, error) {
	if err := s.awaitReady(ctx); err != nil {
		return nil, err
	}
	r, inst := s.view()
	switch {
	case s.ctx.Err() != nil:
		return nil, fault.Cause(s.ctx)
	case s.m.ctx.Err() != nil:
		return nil, errClosed
	case r.State != Running || inst == nil:
		return nil, errState(&r)
	}
	return inst, nil
}

// stream runs a request to the agent that may take as long as the caller allows.
func (s *sandbox) stream(ctx context.Context, request func(context.Context, *guest.Client) error) error {
	inst, err := s.running(ctx)
	if err != nil {
		return err
	}
	return inst.stream(ctx, func(ctx context.Context) error { return request(ctx, inst.agent) })
}

// ask runs a request to the agent that ought to be quick.
func (s *sandbox) ask(ctx context.Context, request func(context.Context, *guest.Client) error) error {
	inst, err := s.running(ctx)
	if err != nil {
		return err
	}
	return inst.ask(ctx, func(ctx context.Context) error { return request(ctx, inst.agent) })
}

// install makes inst the sandbox's machine and r its record, and retires any machine and disk that it had.
// On failure nothing has changed, and the caller still owns inst. The caller holds the state lock.
func (s *sandbox) install(inst *instance, r record) (err error) {
	m, old, before := s.m, s.inst, s.record()
	r.Slots, r.Reason, r.Saved = inst.slots, "", ""
	r.Disk = partName(s.id, "disk-"+registry.NewID())
	if err := inst.nameDisk(r.Disk); err != nil {
		return err
	}
	if old == nil {
		err = s.listen(&r)
	}
	if err == nil {
		if err = s.write(r); err != nil && old == nil {
			s.stopListening()
		}
	}
	if err != nil {
		m.removeDisk(r.Disk)
		return err
	}
	s.mu.Lock()
	s.rec, s.inst = r, inst
	s.mu.Unlock()
	go s.watch(inst)
	if old != nil {
		old.end(fault.New(fault.WrongState, "sandbox %s was rewound or replaced while the call ran", r.Name))
	}
	if before.Disk != "" {
		m.cleanups.Go(func() { s.retire(old, before, inst) })
	}
	return nil
}

// retire frees what install replaced. The old disk goes only when a power cut could not lose the new one.
func (s *sandbox) retire(old *instance, before record, successor *instance) {
	if old != nil {
		old.close()
	}
	s.m.persist("retire a disk", func() error {
		if err := successor.flush(); err != nil && successor.ctx.Err() == nil {
			return err
		}
		if err := s.m.records.Sync(s.id); err != nil {
			return err
		}
		s.m.removeDisk(before.Disk)
		if before.Saved != "" {
			s.m.removeStored(savedKey(before.Disk))
		}
		return nil
	})
}

// detach takes the instance, if there is one, from the sandbox, and ends its calls with why.
// The caller holds the state lock, and must close what it returns.
func (s *sandbox) detach(state State, reason string, why error) *instance {
	s.mu.Lock()
	inst := s.inst
	s.inst, s.rec.State, s.rec.Reason = nil, state, reason
	s.mu.Unlock()
	s.stopListening()
	if inst != nil {
		inst.end(why)
	}
	return inst
}

// halt leaves the sandbox with only its disk. The caller holds the state lock.
func (s *sandbox) halt(state State, reason string, why error) (err error) {
	if inst := s.detach(state, reason, why); inst != nil {
		_ = inst.vm.Pause() // so that the flush misses nothing; a dead machine writes no more either
		err = inst.flush()
		inst.close()
	}
	// Should this fail, the record still says running, which the next Open reads as stopped.
	s.m.logErr("write a record", s.write(s.record()))
	return err
}

// watch sees to it that a crash is recorded even if nobody calls.
func (s *sandbox) watch(inst *instance) {
	<-inst.ctx.Done()
	if inst.crash() != nil {
		// Taking the state lock records it. That is refused only if removal or Close, which do the same, has begun.
		_ = s.change(context.Background(), func(context.Context, *instance) error { return nil })
	}
}

func (s *sandbox) recordCrash() {
	if s.inst == nil {
		return
	}
	if err := s.inst.crash(); err != nil {
		log := s.m.log
		if stack := fault.TraceOf(err); stack != "" {
			log = log.With("stack", stack)
		}
		log.Error("sandbox failed", "sandbox", s.Name(), "reason", err)
		s.m.logErr("flush a failed sandbox's disk", s.halt(Failed, err.Error(), err))
	}
}

// replace takes over an unstarted machine, wakes it unless r is paused, and installs it.
func (s *sandbox) replace(ctx context.Context, inst *instance, r record) (err error) {
	inst.renamed = true // the copy may be from before a rename
	s.m.setExpendable(inst.vm, r.Provisional)
	if r.State == Running {
		err = inst.resume(ctx, &r)
	}
	if err == nil {
		err = s.install(inst, r)
	}
	if err != nil {
		inst.close()
	}
	return err
}

// inner returns what a handle stands for.
func inner(s *Sandbox) *sandbox { return types.Implementation(s).(*sandbox) }

// errState says that a sandbox is in the wrong state, and how to get it running.
func errState(r *record) error {
	switch {
	case r.State == Paused:
		return fault.New(fault.WrongState, "sandbox %s is paused; resume it first", r.Name)
	case r.State == Running:
		return fault.New(fault.WrongState, "sandbox %s is running", r.Name)
	case r.Reason != "":
		return fault.New(fault.WrongState, "sandbox %s is %s; start or rewind it first. The reason: %s",
			r.Name, r.State, r.Reason)
	}
	return fault.New(fault.WrongState, "sandbox %s is %s; start it first", r.Name, r.State)
}

func (s *sandbox) Info() Info {
	r, _ := s.view()
	info := Info{
		ID: s.id, Name: r.Name, State: r.State, Reason: r.Reason, Image: r.Image, IP: netrule.GuestAddr,
		CPUs: r.CPUs, Memory: r.Memory, Disk: r.DiskSize, Generation: r.Generation,
		Created: r.Created, Expires: r.Expires, Ports: ports(r.Ports), Label: r.Label, Job: r.Job,
		CPUBaseline: r.Baseline,
	}
	if parent := s.m.sandboxes.ByID(r.Parent); parent != nil {
		info.Parent = parent.Name()
		return info
	}
	for _, ancestor := range slices.Backward(r.Ancestors) {
		if found := s.m.sandboxes.ByID(ancestor.ID); found != nil {
			info.Ancestor = found.Name()
			break
		}
	}
	return info
}

func (s *sandbox) Inspect(ctx context.Context) (Details, error) {
	if err := s.awaitReady(ctx); err != nil {
		return Details{}, err
	}
	checkpoints, err := s.Checkpoints()
	if err != nil {
		return Details{}, err
	}
	r, inst := s.view()
	d := Details{
		Info: s.Info(), Env: append([]string{}, r.Env...), Checkpoints: checkpoints, Refusals: []Refusal{},
		Egress: s.policy.Egress(), EgressAllow: append([]string{}, r.Rules.Allow...), HostPorts: []int{},
		CopiedFrom: r.CopiedFrom, Exclude: slices.Clone(r.Exclude), Secrets: slices.Clone(r.Rules.Secrets),
	}
	for _, port := range r.Rules.HostPorts {
		d.HostPorts = append(d.HostPorts, int(port))
	}
	if inst == nil {
		return d, nil
	}
	d.Refusals = append(d.Refusals, inst.net.Refusals()...)
	d.Console = inst.vm.ConsoleTail()
	d.Usage, _ = inst.usage()
	return d, nil
}
