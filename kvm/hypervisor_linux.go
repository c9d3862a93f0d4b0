package kvm

import (
	"errors"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

type hypervisor struct {
	device  *os.File
	runSize int // of a vCPU's kvm_run mapping
	cpu     hostCPU

	preFaults bool // KVM can map a page before the guest touches it
}

func openHost() (hv.Hypervisor, error) { return open("/dev/kvm") }

func open(path string) (*hypervisor, error) {
	device, err := os.OpenFile(path, os.O_RDWR, 0)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return nil, fault.New(fault.Unavailable, "%s does not exist: turn on virtualisation in the firmware "+
			"(nested virtualisation in a VM) and load the kvm module. %s", path, remedy.TryLab())
	case errors.Is(err, os.ErrPermission):
		return nil, fault.New(fault.Unavailable, "no permission to open %s: %s. %s",
			path, remedy.JoinKVM(), remedy.TryLab())
	}
	h, scratch := &hypervisor{device: device}, space.NewLocal(device, nil)
	if err == nil {
		err = h.probe(scratch)
	}
	if err != nil {
		scratch.Close()
		device.Close()
		return nil, fault.New(fault.Unavailable, "%s is unusable: %w. "+
			"Stop any other hypervisor, and use Linux 5.10 or later. %s", path, err, remedy.TryLab())
	}
	return h, nil
}

// probe learns from a VM that never runs. That VM stays open: the host kernel patches its own code or sets its CPUs up
// when the first VM appears, and no fork should wait for that.
func (h *hypervisor) probe(scratch space.Host) error {
	b, device := new(space.Batch), scratch.Device()
	version, runSize := getAPIVersion.on(b, device, space.Int(0)), getVCPUMmapSize.on(b, device, space.Int(0))
	preFaults := checkExtension.on(b, device, space.Int(capPreFault))
	if err := scratch.Run(b); err != nil {
		return err
	}
	if b.Value(version) != apiVersion {
		return errors.New("it speaks an unknown version of the KVM API")
	}
	h.runSize, h.preFaults = int(b.Value(runSize)), b.Value(preFaults) > 0
	return h.cpu.probe(scratch)
}

func (h *hypervisor) Name() string     { return "kvm" }
func (h *hypervisor) Device() *os.File { return h.device }

func (h *hypervisor) CheckLinux() error { return refusePVM("/sys/module/kvm_pvm") }

func refusePVM(moduleDir string) error {
	if _, err := os.Stat(moduleDir); err == nil {
		return fault.New(fault.Unavailable, "/dev/kvm is provided by PVM, which cannot run a stock Linux kernel: "+
			"use a host with VT-x or AMD-V. %s", remedy.TryLab())
	}
	return nil
}
