package vmm

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"runtime"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
)

// Config describes a machine to boot.
type Config struct {
	// Kernel is the path of a Linux kernel: a bzImage or ELF file on x86-64, an Image on arm64.
	// An x86-64 ELF file whose OS ABI is "standalone" runs in ring 3, with no virtio devices.
	Kernel string
	// Initramfs is the path of an initial RAM file system, or empty for none.
	Initramfs string
	// Cmdline is added to the kernel's command line.
	Cmdline string
	// CPUs is 1 if it is zero.
	CPUs int
	// CPUBaseline limits the CPU to x86-64-v2, x86-64-v3 or x86-64-v4, so that the machine can be restored on any
	// such CPU of the same vendor. If it is empty, the guest has what the host has.
	CPUBaseline string
	// Memory is in bytes and a multiple of 2 MiB. It is 512 MiB if it is zero.
	Memory int64
	// Strategy says how memory is held. If it is empty, the host's best is chosen.
	Strategy cow.Strategy
	// Dir is where the strategy may keep temporary files. Empty means the system's default.
	Dir string
	// Disks become vda, vdb and so on.
	Disks []Disk
	// Network gives the machine a network card. See [Machine.SetNetwork].
	Network bool
	// FreePageReporting gives the machine a virtio balloon through which its guest hands back the memory that it has
	// freed. See [Machine.FinishReporting]. It is ignored on macOS.
	FreePageReporting bool
	// Console, if set, receives the serial port's output. The guest waits while it blocks.
	Console io.Writer
	// Backend is from package kvm or hvf. Nil means the one for this operating system.
	Backend *Backend
}

const (
	maxCPUs   = 64
	maxMemory = 512 << 30
	maxDisks  = 12
)

// shape is what a machine and all its copies have in common.
type shape struct {
	CPUs       int         `json:"cpus"`
	Memory     int64       `json:"memory"`
	Disks      []diskShape `json:"disks"`
	Network    bool        `json:"network"`
	Standalone bool        `json:"standalone"`
	Balloon    bool        `json:"balloon,omitempty"`
	Baseline   string      `json:"cpu_baseline,omitempty"`
}

type diskShape struct {
	Size      int64 `json:"size"`
	Protected bool  `json:"protected"`
}

func (c Config) shape() (shape, error) {
	s := shape{CPUs: cmp.Or(c.CPUs, 1), Memory: cmp.Or(c.Memory, 512<<20), Network: c.Network}
	s.Balloon, s.Baseline = c.FreePageReporting && runtime.GOOS == "linux", c.CPUBaseline
	for _, d := range c.Disks {
		if err := checkDisk(d); err != nil {
			return s, err
		}
		if d.Size == 0 && d.Writable != nil {
			d.Size = d.Writable.Size()
		}
		s.Disks = append(s.Disks, diskShape{d.Size, d.Protected})
	}
	return s, s.check()
}

func (s shape) check() error {
	switch {
	case s.CPUs < 1 || s.CPUs > maxCPUs:
		return fault.New(fault.Invalid, "a machine cannot have %d CPUs; choose 1 to %d", s.CPUs, maxCPUs)
	case s.Memory <= 0 || s.Memory > maxMemory || s.Memory%(2<<20) != 0:
		return fault.New(fault.Invalid,
			"a machine cannot have %d bytes of memory; choose a multiple of 2 MiB, up to %d GiB",
			s.Memory, maxMemory>>30)
	case len(s.Disks) > maxDisks:
		return fault.New(fault.Invalid, "a machine cannot have %d disks; the limit is %d", len(s.Disks), maxDisks)
	}
	for i, d := range s.Disks {
		if d.Size <= 0 || d.Size%512 != 0 {
			return fault.New(fault.Invalid, "disk %d cannot have %d bytes; set its Size to a positive multiple of 512",
				i, d.Size)
		}
	}
	return hv.CheckBaseline(s.Baseline)
}

// Fingerprint is a digest of the machine that this version of the package boots for c: its whole command line, memory
// map and device models. A program that keeps a booted checkpoint, to spare later boots, should put it in the key,
// beside digests of the kernel and initramfs. The contents of files and disks are not covered.
func (c Config) Fingerprint() (string, error) {
	s, err := c.shape()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(c.description(s)))), nil
}

func (c Config) description(s shape) string {
	b := newBoard(s, serial.State{}, nil, nil, wiring{})
	text := fmt.Sprintf("%s %d %q %+v %v %v %d %d\n", runtime.GOARCH, stateVersion, baseCmdline+" "+c.Cmdline,
		s, ramRegions(s.Memory), mirrorRegion, uint64(serialBase), serialLine)
	for i, device := range b.virtio {
		text += fmt.Sprintln(virtioAddress(i), virtioLine(i), device.Model())
	}
	return text
}
