package kvm

import (
	"errors"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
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
	h := &hypervisor{device: device}
	if err == nil {
		if err = h.probe(); err != nil {
			device.Close()
		}
	}
	if err != nil {
		return nil, fault.New(fault.Unavailable, "%s is unusable: %w. Stop any other hypervisor, "+
			"and use Linux 5.10 or later. %s", path, err, remedy.TryLab())
	}
	return h, nil
}

func (h *hypervisor) probe() error {
	fd := int(h.device.Fd())
	version, err := getAPIVersion.here(fd, nil)
	if err != nil {
		return err
	}
	if version != apiVersion {
		return errors.New("it speaks an unknown version of the KVM API")
	}
	if h.runSize, err = getVCPUMmapSize.here(fd, nil); err != nil {
		return err
	}
	supported, err := checkExtension.hereInt(fd, capPreFault)
	if h.preFaults = supported > 0; err != nil {
		return err
	}
	return h.cpu.probe(fd)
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
