package sandbox

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
)

// A sandbox implements Sandbox. types.SandboxMethods documents its exported methods.
type sandbox struct {
	handle  *Sandbox
	m       *Manager
	id      string
	created time.Time
	policy  *network.Policy

	ctx      context.Context // ends when removal begins, which cuts short whoever has the turn
	cancel   context.CancelCauseFunc
	turn     chan struct{} // holds a token during a transition
	ready    chan struct{} // closed once a saved sandbox has resumed, or failed to
	unsynced atomic.Bool   // the record was written since it was last synced

	// The turn guards these.
	listeners []*network.Port // match rec.Ports while there is an instance
	gone      bool

	mu          sync.Mutex
	rec         record        // changed only with the turn
	inst        *instance     // likewise; nil unless running or paused
	checkpoints []*checkpoint // oldest first
}

// newSandbox returns a sandbox that nobody else can see yet, so its maker has the turn without taking it.
func (m *Manager) newSandbox(id string, r record, policy *network.Policy) *sandbox {
	s := &sandbox{m: m, id: id, created: r.Created, policy: policy, rec: r, turn: make(chan struct{}, 1), ready: make(chan struct{})}
	s.handle = types.NewSandbox(s)
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	if r.Saved == "" {
		close(s.ready)
	}
	return s
}

func (s *sandbox) Name() string { return s.record().Name }

func (s *sandbox) record() record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rec
}

// view returns the record and the instance. A crash shows at once, before anyone has had the turn to record it.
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

// transition runs step with the turn, if the sandbox is in one of the given states (any, if none is given).
// The caller has entered the Manager.
func (s *sandbox) transition(ctx context.Context, step func(context.Context, *instance) error, from ...State) error {
	ctx, cancel := join(ctx, s.ctx)
	defer cancel()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return cause(ctx)
	}
	if s.ctx.Err() != nil {
		return cause(s.ctx)
	}
	s.recordCrash()
	if r := s.record(); len(from) > 0 && !slices.Contains(from, r.State) {
		return errState(&r)
	}
	return explain(ctx, step(ctx, s.inst))
}

// change is a call that consists of one transition.
func (s *sandbox) change(ctx context.Context, step func(context.Context, *instance) error, from ...State) error {
	return s.m.do(ctx, func(ctx context.Context) error { return s.transition(ctx, step, from...) })
}

func (s *sandbox) awaitReady(ctx context.Context) error {
	select {
	case <-s.ready:
		return cause(s.ctx)
	case <-s.ctx.Done():
		return cause(s.ctx)
	case <-ctx.Done():
		return cause(ctx)
	}
}

// running returns the instance, for calls that need no turn.
func (s *sandbox) running(ctx context.Context) (*instance, error) {
	if err := s.awaitReady(ctx); err != nil {
		return nil, err
	}
	r, inst := s.view()
	switch {
	case s.ctx.Err() != nil:
		return nil, cause(s.ctx)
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
	return inst.stream(ctx, request)
}

// ask runs a request to the agent that ought to be quick.
func (s *sandbox) ask(ctx context.Context, request func(context.Context, *guest.Client) error) error {
	inst, err := s.running(ctx)
	if err != nil {
		return err
	}
	return inst.ask(ctx, request)
}

// install makes inst the sandbox's machine and r its record, and retires any machine and disk that it had.
// On failure nothing has changed, and the caller still owns inst. The caller holds the turn.
func (s *sandbox) install(inst *instance, r record) (err error) {
	m, old, before := s.m, s.inst, s.record()
	r.Slots, r.Reason, r.Saved = inst.slots, "", ""
	r.Disk = partName(s.id, "disk-"+newID())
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
		m.chores.start(func() { s.retire(old, before, inst) })
	}
	return nil
}

// retire frees what install replaced. The old disk goes only when a power cut could not lose the new one.
func (s *sandbox) retire(old *instance, before record, successor *instance) {
	if old != nil {
		old.close()
	}
	if err := successor.flush(); successor.ctx.Err() == nil {
		s.m.note("flush a disk", err)
	}
	s.m.note("sync a record", s.syncRecord())
	s.m.removeDisk(before.Disk)
	if before.Saved != "" {
		s.m.removeStored(savedKey(before.Disk))
	}
}

// detach takes the instance, if there is one, from the sandbox, and ends its calls with why.
// The caller holds the turn, and must close what it returns.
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

// halt leaves the sandbox with only its disk. The caller holds the turn.
func (s *sandbox) halt(state State, reason string, why error) (err error) {
	if inst := s.detach(state, reason, why); inst != nil {
		_ = inst.vm.Pause() // so that the flush misses nothing; a dead machine writes no more either
		err = inst.flush()
		inst.close()
	}
	// Should this fail, the record still says running, which the next Open reads as stopped.
	s.m.note("write a record", s.write(s.record()))
	return err
}

// watch sees to it that a crash is recorded even if nobody calls.
func (s *sandbox) watch(inst *instance) {
	<-inst.ctx.Done()
	if inst.crash() != nil {
		// Taking the turn records it. That is refused only if removal or Close, which do the same, has begun.
		_ = s.change(context.Background(), func(context.Context, *instance) error { return nil })
	}
}

func (s *sandbox) recordCrash() {
	if s.inst == nil {
		return
	}
	if err := s.inst.crash(); err != nil {
		s.m.log.Error("sandbox failed", "sandbox", s.Name(), "reason", err)
		s.m.note("flush a failed sandbox's disk", s.halt(Failed, err.Error(), err))
	}
}
