package vmm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"runtime"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
	"github.com/kosa8-vmm/kosa8/internal/machine/virtio"
)

const (
	stateVersion = 2
	maxStateSize = 8 << 20
)

// machineState is all of a stopped machine but its memory and disks.
type machineState struct {
	Version int            `json:"version"`
	Arch    string         `json:"arch"`
	Backend string         `json:"backend"`
	Shape   shape          `json:"shape"`
	CPU     []byte         `json:"cpu"` // in the back end's own layout
	Serial  serial.State   `json:"serial"`
	Devices []virtio.State `json:"devices"`
	Hot     storedPages    `json:"hot,omitzero"` // only on its way to and from JSON
}

// State encodes the vCPUs and devices. With the Memory and each Disk, it is all that Restore needs.
func (c *Checkpoint) State() ([]byte, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	state := *c.state
	state.Hot = storePages(c.hot)
	return json.Marshal(state)
}

// CheckState reports whether Restore would accept a state on this host. It is refused if it is
// damaged, from a newer kosa8, or from a CPU with features that this one lacks.
func CheckState(state []byte) error {
	_, err := decodeState(state)
	return err
}

func damagedState(cause error) error {
	return fault.New(fault.Corrupt, "the saved machine state is damaged: %w", cause)
}

// decodeState returns a frozen machine that has yet to get its memory and disks.
func decodeState(data []byte) (frozen, error) {
	state := new(machineState)
	if len(data) > maxStateSize {
		return frozen{}, fault.New(fault.Corrupt, "the saved machine state has %d bytes, over the limit of %d",
			len(data), maxStateSize)
	}
	// A newer state may not fit our fields, so its version is looked at before the error.
	err := json.Unmarshal(data, state)
	switch {
	case state.Version > stateVersion:
		return frozen{}, fault.New(fault.Incompatible,
			"the machine was saved in format %d, and this kosa8 reads up to %d; upgrade kosa8",
			state.Version, stateVersion)
	case err != nil || state.Version < 1:
		return frozen{}, damagedState(cmp.Or(err, errors.New("it has no version")))
	case state.Arch != runtime.GOARCH:
		return frozen{}, fault.New(fault.Incompatible, "the machine was saved on a %q CPU, and this one is %s",
			state.Arch, runtime.GOARCH)
	}
	if err := state.Shape.check(); err != nil {
		return frozen{}, damagedState(err)
	}
	hot, err := state.Hot.load(state.Shape.Memory)
	if err != nil {
		return frozen{}, err
	}
	if err := newBoard(state.Shape, state.Serial, nil, nil, wiring{}).load(state.Devices); err != nil {
		return frozen{}, err
	}
	hypervisor, err := openNative()
	if err != nil {
		return frozen{}, err
	}
	if state.Backend != hypervisor.Name() {
		return frozen{}, fault.New(fault.Incompatible,
			"the machine was saved under the hypervisor %q, and this host has %s", state.Backend, hypervisor.Name())
	}
	return frozen{hypervisor: hypervisor, state: state, hot: hot}, hypervisor.CheckState(state.CPU, state.Shape.CPUs)
}

// RestoreConfig is what was stored of a Checkpoint.
type RestoreConfig struct {
	// State is from [Checkpoint.State].
	State []byte
	// Base, if set, has as much memory as the stored machine. Memory then starts as a fork of
	// Base's instead of as zeros, and stays shared with it wherever Fill writes nothing.
	Base *Checkpoint
	// Fill writes the stored memory.
	Fill func(ram cow.RAM) error
	// Disks are the back ends, one for each stored disk. Their Size and Protected are ignored.
	Disks []Disk
	// Strategy and Dir are as in [Config], and unused with a Base.
	Strategy cow.Strategy
	Dir      string
}

// Restore rebuilds a stored checkpoint.
func Restore(ctx context.Context, config RestoreConfig) (_ *Checkpoint, err error) {
	defer closeDisksOnError(&err, config.Disks)
	saved, err := decodeState(config.State)
	if err != nil {
		return nil, err
	}
	s := saved.state.Shape
	if len(config.Disks) != len(s.Disks) {
		return nil, fault.New(fault.Invalid, "the saved machine has %d disks, but %d were given",
			len(s.Disks), len(config.Disks))
	}
	for i, d := range config.Disks {
		err = cmp.Or(err, checkDisk(d))
		saved.disks = append(saved.disks, s.Disks[i].apply(d))
	}
	if err == nil && !s.Standalone {
		err = saved.hypervisor.CheckLinux()
	}
	switch {
	case err != nil:
	case config.Base != nil:
		saved.memory, err = config.Base.forkMemory(s.Memory)
	default:
		saved.memory, err = s.newMemory(saved.hypervisor, config.Strategy, config.Dir)
	}
	if err != nil {
		return nil, err
	}
	if config.Fill != nil {
		err = config.Fill(saved.memory)
	}
	if err = cmp.Or(err, ctx.Err(), saved.memory.Err()); err != nil {
		return nil, errors.Join(err, saved.memory.Close())
	}
	return &Checkpoint{frozen: saved}, nil
}

func (c *Checkpoint) forkMemory(size int64) (*cow.Memory, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.closed {
		return nil, errCheckpointClosed
	}
	if c.memory.Size() != size {
		return nil, fault.New(fault.Invalid, "the base has %d bytes of memory, and the saved machine %d",
			c.memory.Size(), size)
	}
	return c.memory.Fork()
}

// version is the oldest format that can describe a machine, so that an older kosa8 refuses only what it cannot run.
func (s shape) version() int {
	if s.Balloon {
		return 2
	}
	return 1
}
