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

// instant is everything that a stopped machine consists of.
type instant struct {
	hypervisor hv.Hypervisor
	state      *machineState // never changed, so copies share it
	memory     *cow.Memory
	disks      []Disk
	hot        hv.HotPages // never changed in place either
}

func (i instant) fork() (instant, error) {
	disks, err := forkDisks(i.disks)
	if err != nil {
		return instant{}, err
	}
	memory, err := i.memory.Fork()
	if err != nil {
		return instant{}, errors.Join(err, closeDisks(disks))
	}
	return instant{i.hypervisor, i.state, memory, disks, i.hot}, nil
}

func (i instant) close() error { return errors.Join(i.memory.Close(), closeDisks(i.disks)) }

// intoMachine turns the instant into a paused machine, or closes it.
func (i instant) intoMachine() (*Machine, error) {
	m := newMachine(i.hypervisor, i.state.Shape, i.state.Serial, i.memory, i.disks)
	m.paused, m.hot = i.state, i.hot
	err := m.board.load(i.state.Devices)
	if err == nil {
		board := m.board.describe()
		board.Hot = i.hot
		m.vm, err = i.hypervisor.Load(board, i.state.CPU)
	}
	if err != nil {
		return nil, errors.Join(err, i.close())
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

// spread turns the instant into count machines, or closes it. Copies are made from copies, so
// that every core can clone at once.
func (i instant) spread(count int, resume bool) ([]*Machine, error) {
	machines, failures := make([]*Machine, count), make([]error, count)
	var work sync.WaitGroup
	var fill func(from instant, first, count, workers int)
	fill = func(from instant, first, count, workers int) {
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
	fill(i, 0, count, runtime.NumCPU())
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
	instant
	paused time.Duration

	mu     sync.RWMutex // guards hot, and is held for reading while the instant is forked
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
	return first.spread(count, false)
}

func (c *Checkpoint) forkIfOpen() (instant, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.closed {
		return instant{}, errCheckpointClosed
	}
	return c.fork()
}

// Become is Fork, but quicker by one copy, because it consumes the checkpoint, even if it fails.
func (c *Checkpoint) Become(count int) ([]*Machine, error) {
	if err := checkCount(count); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	if !c.claim() {
		return nil, errCheckpointClosed
	}
	return c.spread(count, false)
}

func (c *Checkpoint) claim() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	free := !c.closed
	c.closed = true
	return free
}

// Close frees what nothing else shares. After Become it does nothing.
func (c *Checkpoint) Close() error {
	if !c.claim() {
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
