package cow

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// Strategy is a way to hold memory so that it can be forked.
type Strategy string

const (
	// Spaces keeps each copy in a helper process that the host kernel clones. It needs Linux.
	Spaces Strategy = "space"
	// Files maps memory privately from files that never change, and a fork writes the changed
	// pages to a new one. VMs run inside the calling process. On macOS it means Workers.
	// No guest may be running on such memory while it forks.
	Files Strategy = "file"
	// Workers is Files, but each VM and its mapping live in a process of their own.
	Workers Strategy = "worker"
)

const strategyVariable = "KOSA8_MEMORY"

// DefaultStrategy returns what an empty Strategy stands for: the one that $KOSA8_MEMORY names, or
// else the host's best. If the host forbids that and a slower one stands in, notice says so in
// words for the user.
func DefaultStrategy() (strategy Strategy, notice string, err error) {
	backing, strategy, notice, err := newBacking(MemoryConfig{Size: hugePage})
	if err != nil {
		return "", "", err
	}
	backing.Close()
	return strategy, notice, nil
}

// Strategy says how the memory is held. It is never empty.
func (m *Memory) Strategy() Strategy { return m.strategy }

func newBacking(config MemoryConfig) (backing memoryBacking, strategy Strategy, notice string, err error) {
	strategy = cmp.Or(config.Strategy, Strategy(os.Getenv(strategyVariable)))
	if runtime.GOOS == "darwin" && (strategy == "" || strategy == Files) {
		strategy = Workers // Hypervisor.framework allows a process one VM
	}
	switch strategy {
	case "":
		if backing, err = newSpaceMemory(config); !errors.Is(err, space.ErrNotAllowed) {
			return backing, Spaces, "", err
		}
		strategy, notice = Files, fmt.Sprintf("memory is kept in files, so forks are slower: %v", err)
		fallthrough
	case Files, Workers:
		backing, err = newFileMemory(config)
	case Spaces:
		backing, err = newSpaceMemory(config)
	default:
		source := ""
		if config.Strategy == "" {
			source = " in $" + strategyVariable
		}
		err = fault.New(fault.Invalid, "unknown memory strategy %q%s; use %q, %q or %q",
			strategy, source, Spaces, Files, Workers)
	}
	return backing, strategy, notice, err
}

// fileMemory is a private mapping of files that never change.
type fileMemory struct{ *filemem.Memory }

func newFileMemory(config MemoryConfig) (memoryBacking, error) {
	memory, err := filemem.New(config.Size, config.Dir, config.Device)
	return fileMemory{memory}, err
}

func (m fileMemory) fork() (memoryBacking, error) {
	child, err := m.Fork()
	return fileMemory{child}, err
}

func (m fileMemory) peek(data []byte, offset int64) error {
	return m.Gather(data, []Extent{{Offset: offset, Length: int64(len(data))}})
}

func (m fileMemory) usage() (u MemoryUsage, err error) {
	u.Private, u.Shared, u.Proportional, err = m.Usage()
	return u, err
}
