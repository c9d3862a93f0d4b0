package vmm

import (
	"cmp"
	"crypto/rand"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

var errCheckpointClosed = fault.New(fault.WrongState, "the checkpoint is closed or used up")

// frozen is everything that a stopped machine consists of.
type frozen struct {
	hypervisor hv.Hypervisor
	state      *machineState // never changed, so copies share it
	memory     *cow.Memory
	disks      []Disk
	hot        hv.HotPages // never changed in place either
}

func (f frozen) fork() (frozen, error) {
	disks, err := forkDisks(f.disks)
	if err != nil {
		return frozen{}, err
	}
	memory, err := f.memory.Fork()
	if err != nil {
		return frozen{}, errors.Join(err, closeDisks(disks))
	}
	return frozen{f.hypervisor, f.state, memory, disks, f.hot}, nil
}

func (f frozen) close() error { return errors.Join(f.memory.Close(), closeDisks(f.disks)) }

// intoMachine turns f into a paused machine, or closes it.
func (f frozen) intoMachine() (*Machine, error) {
	m := newMachine(f.hypervisor, f.state.Shape, f.state.Serial, f.memory, f.disks)
	m.paused, m.hot = f.state, f.hot
	err := m.board.load(f.state.Devices)
	if err == nil {
		board := m.board.describe()
		board.Hot = f.hot
		m.vm, err = f.hypervisor.Load(board, f.state.CPU)
	}
	if err != nil {
		return nil, errors.Join(err, f.close())
	}
	go m.watch()
	if !m.shape.Standalone {
		if err := m.writeGenerationID(); err != nil {
			return nil, errors.Join(err, m.Close())
		}
		m.vm.Interrupt(generationLine)
	}
	return m, nil
}

// writeGenerationID gives the guest a VMGenID of its own. Linux reseeds when it sees it change.
func (m *Machine) writeGenerationID() error {
	id := make([]byte, 16)
	rand.Read(id)
	return m.board.memory.write(generationAddress, id)
}

// fanOut turns f into count machines, or closes it. Copies are made from copies, so
// that every core can clone at once.
func (f frozen) fanOut(count int, resume bool) ([]*Machine, error) {
	machines, failures := make([]*Machine, count), make([]error, count)
	var work sync.WaitGroup
	var fill func(from frozen, first, count, workers int)
	fill = func(from frozen, first, count, workers int) {
		for count > 1 {
			// Halve the work until each core has a share, and then peel copies off one by one.
			given, helpers := 1, min(workers/2, count/2)
			if helpers > 0 {
				given, workers = count/2, workers-helpers
			}
			clone, err := from.fork()
			if err != nil {
				failures[first] = errors.Join(err, from.close())
				return
			}
			count -= given
			at := first + count
			work.Go(func() { fill(clone, at, given, helpers) })
		}
		machines[first], failures[first] = from.intoMachine()
		if resume && failures[first] == nil {
			failures[first] = machines[first].Resume()
		}
	}
	fill(f, 0, count, runtime.NumCPU())
	work.Wait()
	err := cmp.Or(failures...)
	if err == nil {
		return machines, nil
	}
	for _, m := range machines {
		if m != nil {
			err = errors.Join(err, m.Close())
		}
	}
	return nil, err
}

func checkCount(count int) error {
	const maxCopies = 4096
	if count < 1 || count > maxCopies {
		return fault.New(fault.Invalid, "cannot make %d copies at once; choose 1 to %d", count, maxCopies)
	}
	return nil
}

// Checkpoint is a machine at one instant. It never runs, and shares memory and disk data with
// the machine and with its own forks. Its methods are safe for concurrent use.
type Checkpoint struct {
	frozen
	paused time.Duration

	mu     sync.RWMutex // guards hot, and is held for reading while the frozen machine is forked
	closed bool
}

// Fork makes count paused machines, or none. Each has its own forks of the disks and a new
// VMGenID, and its guest sees the vsock connections that it inherits reset.
func (c *Checkpoint) Fork(count int) ([]*Machine, error) {
	if err := checkCount(count); err != nil {
		return nil, err
	}
	first, err := c.forkIfOpen()
	if err != nil {
		return nil, err
	}
	return first.fanOut(count, false)
}

func (c *Checkpoint) forkIfOpen() (frozen, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.closed {
		return frozen{}, errCheckpointClosed
	}
	return c.fork()
}

// Become is Fork, but quicker by one copy, because it consumes the checkpoint, even if it fails.
func (c *Checkpoint) Become(count int) ([]*Machine, error) {
	if err := checkCount(count); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	if !c.markClosed() {
		return nil, errCheckpointClosed
	}
	return c.fanOut(count, false)
}

func (c *Checkpoint) markClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	wasOpen := !c.closed
	c.closed = true
	return wasOpen
}

// Close frees what nothing else shares. After Become it does nothing.
func (c *Checkpoint) Close() error {
	if !c.markClosed() {
		return nil
	}
	return c.close()
}

// Paused is how long the machine was stopped to make the checkpoint.
func (c *Checkpoint) Paused() time.Duration { return c.paused }

// Memory is the guest's RAM. Reading it unshares nothing.
func (c *Checkpoint) Memory() cow.Sparse { return c.memory }

// Disk returns a disk to read or fork, or the zero Disk if there is none at that index.
func (c *Checkpoint) Disk(index int) Disk { return diskAt(c.disks, index) }

// Done is closed when the checkpoint is closed, or lost because the host killed its memory.
func (c *Checkpoint) Done() <-chan struct{} { return c.memory.Done() }

// Usage measures the checkpoint's memory.
func (c *Checkpoint) Usage() (Usage, error) { return c.memory.Usage() }

// SetExpendable asks a host that runs out of memory to end this checkpoint before machines.
// Its forks inherit the setting.
func (c *Checkpoint) SetExpendable(expendable bool) error { return c.memory.SetExpendable(expendable) }
