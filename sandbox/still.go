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

// A still is a machine at one instant, in RAM. Forks, templates, checkpoints, snapshots and saved sandboxes all
// pass through one. It is freed when the last holder releases it.
type still struct {
	guestRecord
	m      *Manager
	vm     *vmm.Checkpoint
	pause  time.Duration // how long the source's workloads stood
	unheld bool          // the guest did not confirm that they did
	refs   atomic.Int32
	unpin  func()
}

func (m *Manager) newStill(vm *vmm.Checkpoint, slots []string, net network.State) *still {
	st := &still{guestRecord: guestRecord{formatVersion, slots, net}, m: m, vm: vm, unpin: m.pin(slots...)}
	st.refs.Store(1)
	return st
}

// retain adds a holder. The caller holds the lock of a place that holds the still.
func (st *still) retain() *still {
	st.refs.Add(1)
	return st
}

func (st *still) release() {
	if st.refs.Add(-1) == 0 {
		st.unpin()
		st.m.chores.start(func() { st.m.note("free a machine's copy", st.vm.Close()) })
	}
}

// lost reports whether the host has killed the process that held the memory.
func (st *still) lost() bool {
	select {
	case <-st.vm.Done():
		return true
	default:
		return false
	}
}

// capture copies the machine, which carries on as it was. The caller holds the turn.
func (i *instance) capture(ctx context.Context, patience time.Duration, watch *stopwatch) (*still, error) {
	start, unheld := time.Now(), i.unheld
	if !i.paused {
		unheld = !i.hold(ctx, patience)
	}
	watch.lap("hold")
	var (
		vm  *vmm.Checkpoint
		net network.State
	)
	err := cause(ctx)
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
	st := i.m.newStill(vm, i.slots, net)
	st.pause, st.unheld = pause, unheld
	return st, nil
}

// capture copies a running or paused sandbox, and returns its record as of that instant.
func (s *sandbox) capture(ctx context.Context, watch *stopwatch) (st *still, r record, err error) {
	err = s.transition(ctx, func(ctx context.Context, inst *instance) error {
		r = s.record()
		st, err = inst.capture(ctx, s.m.holdPatience, watch)
		return err
	}, Running, Paused)
	return st, r, err
}

// copy returns one sleeping copy.
func (st *still) copy(policy *network.Policy) (*instance, error) {
	machines, err := st.vm.Fork(1)
	if err != nil {
		return nil, err
	}
	return st.m.newInstance(machines[0], st.Slots, policy, st.Network), nil
}

// become returns sleeping copies, for one clone fewer than copy would take. Its only holder must still release st.
func (st *still) become(count int, policy *network.Policy) ([]*instance, error) {
	machines, err := st.vm.Become(count)
	instances := make([]*instance, len(machines))
	for i, vm := range machines {
		instances[i] = st.m.newInstance(vm, st.Slots, policy, st.Network)
	}
	return instances, err
}

// contents is everything but the disks, ready for the chunk store.
func (st *still) contents() (snapshot.Contents, error) {
	state, err := st.vm.State()
	if err != nil {
		return snapshot.Contents{}, err
	}
	about, err := json.Marshal(st.guestRecord)
	return snapshot.Contents{
		Blobs:   map[string][]byte{stateBlob: state, guestBlob: about},
		Streams: map[string]cow.Sparse{memoryStream: st.vm.Memory()},
	}, err
}

// store puts everything but the disks in the chunk store.
func (st *still) store(ctx context.Context, key snapshot.Key) error {
	contents, err := st.contents()
	if err == nil {
		_, err = st.m.chunks.Replace(ctx, key, contents)
	}
	return err
}

// A loaded still remembers where it came from, so that another can be loaded as its difference from this one.
type loaded struct {
	*still
	from *snapshot.Snapshot
}

// load reads a stored machine into RAM, sharing the pages that it has in common with base, which may be nil.
// It takes over disk, which is nil for a machine that has none.
func (m *Manager) load(ctx context.Context, from *snapshot.Snapshot, disk *cow.Disk, base *loaded) (_ *still, err error) {
	defer func() {
		if err != nil && disk != nil {
			err = errors.Join(err, disk.Close())
		}
	}()
	var about guestRecord
	if err := decode("the stored machine", from.Blob(guestBlob), &about); err != nil {
		return nil, err
	}
	table, err := m.imageTable(about.Slots)
	if err != nil {
		return nil, err
	}
	config := vmm.RestoreConfig{State: from.Blob(stateBlob), Disks: machineDisks(disk, table), Dir: m.path(scratchDir)}
	var baseline *snapshot.Snapshot
	if base != nil {
		config.Base, baseline = base.vm, base.from
	}
	if err := m.makeRoomToLoad(from, baseline); err != nil {
		return nil, err
	}
	phase.Begin(ctx, "loading memory")
	config.Fill = func(ram cow.RAM) error { return from.Load(ctx, memoryStream, ram, baseline) }
	vm, err := vmm.Restore(ctx, config)
	if err != nil {
		return nil, err
	}
	return m.newStill(vm, about.Slots, about.Network), nil
}

// loadWithDisk loads a stored machine whose disk has the same name in the disk store.
func (m *Manager) loadWithDisk(ctx context.Context, from *snapshot.Snapshot, base *loaded) (*still, error) {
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
		m.note("remove a disk", err)
	}
}

func (m *Manager) removeStored(key snapshot.Key) {
	if err := m.chunks.Remove(key); fault.CodeOf(err) != fault.NotFound {
		m.note("remove a stored machine", err)
		m.garbage.Store(true)
	}
}
