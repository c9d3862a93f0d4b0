package hvf

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// host is all that differs between a Mac and the tests' imitation of one.
type host struct {
	os, arch, version string
	supported         bool // the kernel offers the framework
	translated        bool // this is an Intel program under Rosetta

	lookup     func(library, name string) (uintptr, error)
	invoke     func(function uintptr, args ...uintptr) uintptr
	withVector uintptr // the address of the assembly stub
}

// withVectorAddress is set by the assembly on arm64, and is 0 elsewhere.
var withVectorAddress uintptr

type hypervisor struct {
	framework
	cpu      cpuIdentity
	maxVCPUs int

	inUse   atomic.Bool // the process has its one VM
	trialMu sync.Mutex  // serialises trial loads
}

const (
	oldestMacOS = 15 // the first with an interrupt controller; to a program from an old SDK, 26 reads as 16
	noNesting   = "this Mac offers no hypervisor, as happens inside a virtual machine; run kosa8 on the Mac itself"
)

func (h host) check() error {
	major, _, _ := strings.Cut(h.version, ".")
	release, _ := strconv.Atoi(major) // 0 for a version that is not one
	switch {
	case h.os != "darwin":
		return fault.New(fault.Unavailable, "Hypervisor.framework is part of macOS, and this is %s", h.os)
	case h.translated:
		return fault.New(fault.Unavailable,
			"this is an Intel build of kosa8, running under Rosetta; install the darwin/arm64 build")
	case h.arch != "arm64":
		return fault.New(fault.Unavailable, "this is an Intel Mac, and on macOS kosa8 needs Apple silicon; "+
			"use such a Mac, or run kosa8 on Linux with KVM")
	case release < oldestMacOS:
		return fault.New(fault.Unavailable, "this is macOS %s, and kosa8 needs %d or later; "+
			"upgrade in System Settings > General > Software Update", h.version, oldestMacOS)
	case !h.supported:
		return fault.New(fault.Unavailable, noNesting)
	}
	return nil
}

func open(on host) (*hypervisor, error) {
	if err := on.check(); err != nil {
		return nil, err
	}
	h := &hypervisor{framework: framework{host: on}}
	for _, name := range functionNames {
		address, err := on.lookup(libraryOf(name), name)
		if err != nil {
			return nil, fault.New(fault.Unavailable, "macOS %s lacks %s (%w); update macOS", on.version, name, err)
		}
		h.addresses = append(h.addresses, address)
	}
	switch err := h.probe(); {
	case errors.Is(err, statusDenied):
		return nil, errUnsigned()
	case errors.Is(err, statusUnsupported):
		return nil, fault.New(fault.Unavailable, noNesting)
	case errors.Is(err, statusNoResources):
		return nil, err
	case err != nil:
		return nil, fault.New(fault.Unavailable, "Hypervisor.framework is unusable: %w", err)
	}
	return h, nil
}

// errUnsigned gives commands that need no file of ours, so they also serve after go install.
func errUnsigned() error {
	const entitlement = "com.apple.security.hypervisor"
	program, _ := os.Executable() // without it the advice is only less exact
	return fault.New(fault.Unavailable, "this program lacks the entitlement %s; sign it and start it again: "+
		"/usr/libexec/PlistBuddy -c 'Add :%[1]s bool true' kosa8.entitlements; "+
		"codesign --force --sign - --entitlements kosa8.entitlements '%s'",
		entitlement, strings.ReplaceAll(cmp.Or(program, "kosa8"), "'", `'\''`))
}

// probe learns from a VM that never runs, and leaves the process free to make another.
func (h *hypervisor) probe() error {
	if err := h.call(vmCreate, 0); err != nil {
		return err
	}
	v := &vm{hypervisor: h}
	defer v.Close()
	limit, err := h.get(vmMaxVCPUs)
	if err != nil {
		return err
	}
	h.maxVCPUs = int(limit)
	if h.cpu.Timebase, err = h.get(timebaseInfo); err != nil {
		return err
	}
	if err := v.addVCPU(); err != nil {
		return err
	}
	return v.onEach(func(c *vcpu) {
		for i, id := range identityRegisters {
			h.cpu.Registers[i] = c.read(getSystemRegister, id)
		}
		// The framework cannot notice a vector that is passed wrongly, so we must.
		sent := vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}
		c.writeVector(0, sent)
		if c.readVector(0) != sent {
			c.note(errors.New("a SIMD register does not hold what was written to it"))
		}
	})
}

func (h *hypervisor) Name() string      { return "hvf" }
func (h *hypervisor) Device() *os.File  { return nil }
func (h *hypervisor) CheckLinux() error { return nil }
