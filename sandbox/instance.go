package sandbox

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/images"
	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	// holdTimeout is how long a fork waits for the guest to freeze its workloads.
	holdTimeout = time.Second
	// guestTimeout bounds every other wait for an answer. It allows for a host that is emulated and overloaded.
	guestTimeout = 3 * time.Minute
	// crashTimeout is how long after a broken connection the machine's own end may take to show.
	crashTimeout = 500 * time.Millisecond

	maxHostname = 63
)

// The machine's two disks. Both report one fixed capacity, so that a template fits any disk and any images.
const (
	dataDisk  = 0
	imageDisk = 1
	capacity  = 16 << 40
)

func machineDisks(data *cow.Disk, table images.Table) []vmm.Disk {
	return []vmm.Disk{
		dataDisk:  {Writable: data, Size: capacity},
		imageDisk: {ReadOnly: table, Size: capacity, Protected: true},
	}
}

// An instance is one machine, with the host's ends of its agent and its network.
type instance struct {
	m     *Manager
	vm    *vmm.Machine
	agent *guest.Client
	net   *network.Network
	ctx   context.Context // ends, with the reason, when the machine does or is about to
	end   context.CancelCauseFunc
	close func()

	// The owner's state lock guards these.
	slots        []string // digests of the images on its image disk
	paused       bool
	unstarted    bool // a copy that has not run yet; its workloads are held until it is woken
	unquiesced   bool // paused without the guest having frozen its workloads
	track        bool // record changed files from the wake on
	keepTracking bool // the record is from before the machine was saved
	renamed      bool // renamed while paused
}

// crashError is the cause of an instance's end when nobody asked for it.
type crashError struct{ error }

func (c crashError) Unwrap() error { return c.error }

// newInstance takes over a paused copy of a machine.
func (m *Manager) newInstance(vm *vmm.Machine, slots []string, policy *netrule.Policy, net network.State) *instance {
	inst := &instance{m: m, vm: vm, agent: guest.NewClient(vm.Dial), slots: slots, paused: true, unstarted: true}
	inst.ctx, inst.end = context.WithCancelCause(context.Background())
	inst.net = network.New(network.Config{
		Policy: policy, Deliver: vm.Deliver, Inherit: net, Outside: m.outside, Failed: inst.fail, Secrets: m.secrets,
	})
	vm.SetNetwork(inst.net.Input)
	inst.close = sync.OnceFunc(func() {
		inst.end(fault.New(fault.WrongState, "the machine was closed"))
		m.logErr("close a machine", vm.Close())
		_ = inst.agent.Close() // its connections ended with the machine
		inst.net.Close()
	})
	go func() {
		<-vm.Done()
		inst.fail(cmp.Or(vm.Err(), errors.New("the machine ended")))
	}()
	return inst
}

// fail ends the instance as a crash. It waits for nothing.
func (i *instance) fail(cause error) {
	if fault.CodeOf(cause) != fault.Exhausted {
		cause = fault.New(fault.GuestFailed, "%w", cause)
	}
	i.end(crashError{cause})
}

// crash returns why the machine ended by itself, or nil.
func (i *instance) crash() error {
	if crash, ok := errors.AsType[crashError](context.Cause(i.ctx)); ok {
		return crash
	}
	return nil
}

func (i *instance) stream(ctx context.Context, request func(context.Context) error) error {
	ctx, cancel := join(ctx, i.ctx)
	defer cancel()
	return i.explain(ctx, request(ctx))
}

func (i *instance) ask(ctx context.Context, request func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, guestTimeout, types.ErrNoAnswer)
	defer cancel()
	return i.stream(ctx, request)
}

// explain prefers the reason that the machine ended to the broken connection that followed from it.
func (i *instance) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if fault.CodeOf(err) == fault.GuestFailed {
		select {
		case <-i.ctx.Done():
		case <-ctx.Done():
		case <-time.After(crashTimeout):
		}
	}
	return fault.Explain(i.ctx, fault.Explain(ctx, err))
}

func identity(r *record, setHostname bool) guest.Identity {
	id := guest.Identity{Name: r.Name, Generation: uint64(r.Generation)}
	if setHostname {
		id.Hostname = r.Hostname[:min(len(r.Hostname), maxHostname)]
	}
	return id
}

// wake starts a copy, without waiting for it. The message goes first, so that the guest finds it at once.
func (i *instance) wake(ctx context.Context, id guest.Identity) error {
	err := i.ask(ctx, func(ctx context.Context) error {
		wake := guest.Wake{Identity: id, TrackChanges: i.track, KeepTracking: i.track && i.keepTracking}
		if err := i.agent.Wake(ctx, wake); err != nil {
			return err
		}
		return i.vm.Resume()
	})
	if err == nil {
		i.paused, i.unstarted, i.renamed = false, false, false
	}
	return err
}

// awake waits until a woken copy takes commands.
func (i *instance) awake(ctx context.Context) error {
	return i.ask(ctx, i.agent.Awake)
}

// hold freezes the guest's workloads and says whether the guest confirmed that. A release must follow either way.
func (i *instance) hold(ctx context.Context, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return i.agent.Hold(ctx) == nil
}

func (i *instance) release() {
	if err := i.agent.Release(); i.ctx.Err() == nil {
		i.m.logErr("release a guest's workloads", err)
	}
}

// pause holds the workloads first, so that a paused machine can be copied, and resumes to the right time of day.
func (i *instance) pause(ctx context.Context) error {
	held := i.hold(ctx, i.m.holdTimeout)
	err := fault.Cause(ctx)
	if err == nil {
		err = i.explain(ctx, i.vm.Pause())
	}
	if err != nil {
		i.release()
		return err
	}
	i.paused, i.unquiesced = true, !held
	return nil
}

// resume undoes pause, or wakes a copy. The machine may be running even if it fails: see i.paused.
func (i *instance) resume(ctx context.Context, r *record) error {
	if i.unstarted {
		if err := i.wake(ctx, identity(r, i.renamed)); err != nil {
			return err
		}
		return i.awake(ctx)
	}
	if err := i.vm.Resume(); err != nil {
		return i.explain(ctx, err)
	}
	renamed := i.renamed
	i.paused, i.renamed = false, false
	defer i.release()
	return i.ask(ctx, func(ctx context.Context) error {
		if err := i.agent.SetClock(ctx); err != nil || !renamed {
			return err
		}
		return i.agent.SetIdentity(ctx, identity(r, true))
	})
}

// setData gives a machine that has no data disk its own.
func (i *instance) setData(disk *cow.Disk) error {
	if _, err := i.vm.SetDisk(dataDisk, machineDisks(disk, nil)[dataDisk]); err != nil {
		return errors.Join(err, disk.Close())
	}
	return nil
}

// setImages replaces the image disk. Slots that the guest has used must stay as they are.
func (i *instance) setImages(slots []string) error {
	table, err := i.m.imagePool.Table(slots)
	if err != nil {
		return err
	}
	if _, err := i.vm.SetDisk(imageDisk, machineDisks(nil, table)[imageDisk]); err != nil {
		return err
	}
	i.slots = slots
	return nil
}

// usage is zero for a machine that is ending.
func (i *instance) usage() (_ Usage, cpuMS float64) {
	used, _ := i.vm.Usage()
	memory := Usage{Shared: used.Shared, Private: used.Private, PageTables: used.PageTables}
	return memory, types.Milliseconds(used.CPUTime)
}

func (i *instance) flush() error {
	if disk := i.vm.Disk(dataDisk).Writable; disk != nil {
		return disk.Flush()
	}
	return nil
}

// nameDisk makes the data disk outlast this process.
func (i *instance) nameDisk(name string) error {
	if disk := i.vm.Disk(dataDisk).Writable; disk != nil {
		return disk.SetName(name)
	}
	return fault.New(fault.GuestFailed, "the machine has ended")
}
