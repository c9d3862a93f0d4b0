package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// The parts of a stored machine.
const (
	stateBlob    = "state"
	guestBlob    = "guest"
	memoryStream = "memory"
)

// guestRecord is what the host knows about a machine beyond its memory, devices and disk.
type guestRecord struct {
	Version int           `json:"version"`
	Slots   []string      `json:"slots"`
	Network network.State `json:"network"`
}

// A memSnapshot is a machine at one instant, in RAM. Forks, templates, checkpoints, snapshots and saved sandboxes all
// pass through one. It is freed when the last holder releases it.
type memSnapshot struct {
	guestRecord
	m          *Manager
	vm         *vmm.Checkpoint
	pause      time.Duration // how long the source's workloads stood
	unquiesced bool          // the guest did not confirm that they did
	refs       atomic.Int32
	unpin      func()
}

func (m *Manager) newMemSnapshot(vm *vmm.Checkpoint, slots []string, net network.State) *memSnapshot {
	snap := &memSnapshot{guestRecord: guestRecord{records.Version, slots, net}, m: m, vm: vm}
	snap.unpin = m.imagePool.Pin(slots...)
	snap.refs.Store(1)
	return snap
}

// Retain adds a holder. The caller is one, or has locked one.
func (snap *memSnapshot) Retain() { snap.refs.Add(1) }

func (snap *memSnapshot) Release() {
	if snap.refs.Add(-1) == 0 {
		snap.unpin()
		snap.m.cleanups.Go(func() { snap.m.logErr("free a machine's copy", snap.vm.Close()) })
	}
}

// Lost reports whether the host has killed the process that held the memory.
func (snap *memSnapshot) Lost() bool {
	select {
	case <-snap.vm.Done():
		return true
	default:
		return false
	}
}

// capture copies the machine, which carries on as it was. The caller holds the state lock.
func (i *instance) capture(ctx context.Context, timeout time.Duration, watch *stopwatch) (*memSnapshot, error) {
	start, unquiesced := time.Now(), i.unquiesced
	if !i.paused {
		unquiesced = !i.hold(ctx, timeout)
	}
	watch.lap("hold")
	var vm *vmm.Checkpoint
	var net network.State
	err := fault.Cause(ctx)
	if err == nil {
		vm, err = i.vm.Checkpoint(func() { net = i.net.Capture() })
	}
	if !i.paused {
		i.release()
	}
	pause := time.Since(start)
	watch.lap("capture")
	if err != nil {
		return nil, i.explain(ctx, err)
	}
	snap := i.m.newMemSnapshot(vm, i.slots, net)
	snap.pause, snap.unquiesced = pause, unquiesced
	return snap, nil
}

// capture copies a running or paused sandbox, and returns its record as of that instant.
func (s *sandbox) capture(ctx context.Context, watch *stopwatch) (snap *memSnapshot, r record, err error) {
	err = s.transition(ctx, func(ctx context.Context, inst *instance) error {
		r = s.record()
		snap, err = inst.capture(ctx, s.m.holdTimeout, watch)
		return err
	}, Running, Paused)
	return snap, r, err
}

// copy returns one unstarted copy.
func (snap *memSnapshot) copy(policy *netrule.Policy) (*instance, error) {
	machines, err := snap.vm.Fork(1)
	if err != nil {
		return nil, err
	}
	return snap.m.newInstance(machines[0], snap.Slots, policy, snap.Network), nil
}

// consume turns the snapshot itself into unstarted copies, for one clone fewer than copy would take.
// Its only holder must release it all the same.
func (snap *memSnapshot) consume(count int, policy *netrule.Policy) ([]*instance, error) {
	machines, err := snap.vm.Become(count)
	instances := make([]*instance, len(machines))
	for i, vm := range machines {
		instances[i] = snap.m.newInstance(vm, snap.Slots, policy, snap.Network)
	}
	return instances, err
}

func (snap *memSnapshot) consumeOne(policy *netrule.Policy) (*instance, error) {
	instances, err := snap.consume(1, policy)
	if err != nil {
		return nil, err
	}
	return instances[0], nil
}

// contents is everything but the disks, ready for the chunk store.
func (snap *memSnapshot) contents() (snapshot.Contents, error) {
	state, err := snap.vm.State()
	if err != nil {
		return snapshot.Contents{}, err
	}
	about, err := json.Marshal(snap.guestRecord)
	return snapshot.Contents{
		Blobs:   map[string][]byte{stateBlob: state, guestBlob: about},
		Streams: map[string]cow.Sparse{memoryStream: snap.vm.Memory()},
	}, err
}

// store puts everything but the disks in the chunk store.
func (snap *memSnapshot) store(ctx context.Context, key snapshot.Key) error {
	contents, err := snap.contents()
	if err == nil {
		contents.Streams[memoryStream] = snap.m.pacer.Pace(ctx, snap.vm.Memory())
		_, err = snap.m.chunks.Replace(ctx, key, contents)
	}
	return err
}

// A loaded memSnapshot remembers where it came from, so that another can be loaded as its difference from this one.
type loaded struct {
	*memSnapshot
	from  *snapshot.Snapshot
	shape shape
}

// load reads a stored machine into RAM, sharing the pages that it has in common with base, which may be nil.
// It takes over disk, which is nil for a machine that has none.
func (m *Manager) load(ctx context.Context, from *snapshot.Snapshot, disk *cow.Disk,
	base *loaded) (_ *memSnapshot, err error) {
	defer func() {
		if err != nil && disk != nil {
			err = errors.Join(err, disk.Close())
		}
	}()
	var about guestRecord
	if err := records.Decode("the stored machine", from.Blob(guestBlob), &about); err != nil {
		return nil, err
	}
	table, err := m.imagePool.Table(about.Slots)
	if err != nil {
		return nil, err
	}
	config := vmm.RestoreConfig{State: from.Blob(stateBlob), Disks: machineDisks(disk, table), Dir: m.path(scratchDir)}
	var baseline *snapshot.Snapshot
	if base != nil {
		config.Base, baseline = base.vm, base.from
	}
	taken, err := m.makeRoomToLoad(from, baseline)
	if err != nil {
		return nil, err
	}
	defer taken()
	phase.Begin(ctx, "loading memory")
	config.Fill = func(ram cow.RAM) error { return from.Load(ctx, memoryStream, ram, baseline) }
	vm, err := vmm.Restore(ctx, config)
	if err != nil {
		return nil, err
	}
	return m.newMemSnapshot(vm, about.Slots, about.Network), nil
}

// loadWithDisk loads a stored machine whose disk has the same name in the disk store.
func (m *Manager) loadWithDisk(ctx context.Context, from *snapshot.Snapshot, base *loaded) (*memSnapshot, error) {
	disk, err := m.forkDisk(from.Info().Name)
	if err != nil {
		return nil, err
	}
	return m.load(ctx, from, disk, base)
}

// forkDisk returns a copy of a stored disk, which stays as it is until a record stops naming it.
func (m *Manager) forkDisk(name string) (*cow.Disk, error) {
	disk, err := m.disks.Open(name)
	if err != nil {
		return nil, err
	}
	defer disk.Close()
	return disk.Fork()
}

func (m *Manager) removeDisk(name string) {
	if err := m.disks.Remove(name); fault.CodeOf(err) != fault.NotFound {
		m.logErr("remove a disk", err)
	}
}

func (m *Manager) removeStored(key snapshot.Key) {
	if err := m.chunks.Remove(key); fault.CodeOf(err) != fault.NotFound {
		m.logErr("remove a stored machine", err)
		m.garbage.Store(true)
	}
}
