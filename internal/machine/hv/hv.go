// Package hv is what vmm asks of a hypervisor back end. Backend.mu is held while one is opened.
package hv

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The ways in which a guest ends itself.
var (
	ErrPoweredOff = fault.New(fault.GuestFailed, "the guest powered off")
	ErrReset      = fault.New(fault.GuestFailed, "the guest rebooted")
)

// Hypervisor makes VMs. Each memory gets at most one in its life.
type Hypervisor interface {
	// Name identifies the back end in stored state.
	Name() string
	// Device is the file, if any, that must stay open wherever a VM's memory is mapped.
	Device() *os.File
	// CheckLinux fails if only standalone programs can run here.
	CheckLinux() error
	// CheckState fails unless Load would accept the state on this host.
	CheckState(state []byte, cpus int) error
	// Boot makes a paused VM whose first vCPU starts at the entry.
	Boot(Board, Entry) (VM, error)
	// Load makes a paused VM from what Save returned. Its first Resume must be given that state.
	Load(board Board, state []byte) (VM, error)
	// SkipTime returns a state from which Resume sets the guest's clocks that much later.
	SkipTime(state []byte, cpus int, by time.Duration) ([]byte, error)
}

// VM is the vCPUs and their interrupt controller. Only Interrupt may run beside other calls.
type VM interface {
	// Resume starts the vCPUs. Given a state, it first sets the guest's clocks back to that moment.
	Resume(clocksFrom []byte) error
	// Pause returns once every vCPU is between instructions and the Bus has seen all their writes.
	Pause() error
	// Save reads a paused VM. No Interrupt may be in progress.
	Save() ([]byte, error)
	// Interrupt raises an edge on a line.
	Interrupt(line int)
	// Close releases the VM. Its memory must be closed next.
	Close()
}

// Board is everything that a VM is wired to.
type Board struct {
	CPUs   int
	Memory *cow.Memory
	RAM    []Region
	Bus    Bus
	// Baseline is empty, or the one of Baselines that a booted CPU is limited to.
	Baseline string

	// The rest lets a back end spare the guest some exits. It may ignore any of it.

	Lines     []int    // the interrupt lines that are raised often
	Doorbells []uint64 // 32-bit writes whose value is unused and that may reach the Bus late
	Sinks     []uint64 // 32-bit writes that have no effect
	Mirror    Region   // device registers whose current values the devices keep in Memory
	Hot       HotPages
}

// Baselines are the levels of x86-64, lowest first.
var Baselines = []string{"x86-64-v2", "x86-64-v3", "x86-64-v4"}

// CheckBaseline refuses a baseline that a machine here cannot have. The empty one is the host's own CPU.
func CheckBaseline(baseline string) error {
	switch {
	case baseline == "":
	case !slices.Contains(Baselines, baseline):
		return fault.New(fault.Invalid, "%.40q is no CPU baseline; choose from %s",
			baseline, strings.Join(Baselines, ", "))
	case runtime.GOARCH != "amd64":
		return fault.New(fault.Invalid, "the baseline %s needs an x86-64 host, and this one is %s",
			baseline, runtime.GOARCH)
	}
	return nil
}

// Region maps guest physical addresses to a range of the memory.
type Region struct {
	Address      uint64
	Offset, Size int64
}

// Bus receives what the guest does outside RAM, from many goroutines at once.
type Bus interface {
	Read(address uint64, data []byte)
	// Write returns true to park the vCPU until the VM is next paused and resumed.
	Write(address uint64, data []byte) (park bool)
	// Stopped reports that a vCPU cannot go on. It must not call the VM.
	Stopped(error)
}

// PortBase is added to an x86 port number to make its Bus address.
const PortBase = 1 << 63

// Entry is where and how a guest starts.
type Entry struct {
	PC  uint64
	Arg uint64 // the boot protocol's one register

	// On arm64, this many bytes from PC are code that instruction fetches must see.
	CodeSize uint64

	// x86-64 starts in long mode, with these tables.
	PageTable, GDT uint64
	User           bool // in ring 3, with access to ports
}

// The GDT that Entry names has these selectors, as Linux's boot protocol demands.
const (
	CodeSelector = 0x10
	DataSelector = 0x18
)

// Where x86-64 back ends put the interrupt controllers.
const (
	IOAPICAddress = 0xfec00000
	LAPICAddress  = 0xfee00000
)

// The layout of a virtio-mmio device, as far as a Board needs it.
const (
	VirtioSize     = 0x200
	VirtioDoorbell = 0x50
	VirtioAck      = 0x64
)

// HotPages are the ranges of a Board's Memory that a new copy is expected to use at once. A back
// end may get them ready together, to spare the guest a fault on each. Wrong ones only cost time.
type HotPages struct {
	Written []cow.Extent
	Used    []cow.Extent // read or written, or between pages that are
}

// Every copy pays for its hot pages, so they are bounded.
const (
	MaxHotWritten = 4 << 20
	MaxHotUsed    = 16 << 20
)

// Prefaulter is a VM that can tell which pages its guest uses, and that heeds Board.Hot.
type Prefaulter interface {
	// Prefault gets the hot pages of a paused VM ready again, after a fork of its memory.
	Prefault() error
	// Watch starts the record, before the first Resume. It slows the guest.
	// It returns errors.ErrUnsupported if this VM has no use for hot pages.
	Watch() error
	// Touched ends it, once the VM is paused.
	Touched() (HotPages, error)
}
