package main

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strings"
)

// Host says where figures were taken.
type Host struct {
	CPU        string `json:"cpu"`
	Cores      int    `json:"cores"`
	Kernel     string `json:"kernel"`
	Hypervisor string `json:"hypervisor"`
	HugePages  string `json:"huge_pages"`
	// Emulated figures mean something only as ratios within one run.
	Emulated bool `json:"emulated"`
	// SlowClock is how many times slower than real time the lab's clock ran.
	SlowClock string `json:"slow_clock,omitempty"`
}

func thisHost() Host {
	read := func(path string) string {
		data, _ := os.ReadFile(path) // what cannot be read stays unnamed
		return strings.TrimSpace(string(data))
	}
	between := func(text, start, end string) string {
		_, text, _ = strings.Cut(text, start)
		text, _, _ = strings.Cut(text, end)
		return text
	}
	h := Host{
		CPU: between(read("/proc/cpuinfo"), "model name\t: ", "\n"), Cores: runtime.NumCPU(),
		Kernel: read("/proc/sys/kernel/osrelease"), Emulated: os.Getenv("KOSA8_LAB") != "",
		HugePages: between(read("/sys/kernel/mm/transparent_hugepage/enabled"), "[", "]"),
	}
	if h.Emulated {
		h.SlowClock = cmp.Or(os.Getenv("KOSA8_LAB_SLOW_CLOCK"), "1")
	}
	for _, module := range []string{"kvm", "kvm_intel", "kvm_amd", "kvm_pvm"} {
		if _, err := os.Stat("/sys/module/" + module); err == nil {
			h.Hypervisor = module
		}
	}
	return h
}

func (h Host) String() string {
	kind := "not emulated"
	if h.Emulated {
		kind = "EMULATED, clock slowed " + h.SlowClock + "x: compare only ratios"
	}
	return fmt.Sprintf("%s, %d cores, Linux %s, %s, huge pages %s (%s)",
		h.CPU, h.Cores, h.Kernel, h.Hypervisor, h.HugePages, kind)
}
