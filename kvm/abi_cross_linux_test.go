package kvm

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// arm64Names gives the header's expression for each of our arm64 constants.
var arm64Names = map[string]string{
	"capIPASize":              "KVM_CAP_ARM_VM_IPA_SIZE",
	"featurePSCI":             "1 << KVM_ARM_VCPU_PSCI_0_2",
	"mpStateStopped":          "KVM_MP_STATE_STOPPED",
	"irqTypeShared":           "KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT",
	"regSizeShift":            "KVM_REG_SIZE_SHIFT",
	"regClassMask":            "KVM_REG_ARM_COPROC_MASK",
	"regClassCache":           "KVM_REG_ARM_DEMUX",
	"regClassSystem":          "KVM_REG_ARM64_SYSREG",
	"regClassFirmware":        "KVM_REG_ARM_FW",
	"regClassServices":        "KVM_REG_ARM_FW_FEAT_BMAP",
	"regX0":                   "CORE(regs.regs[0])",
	"regPC":                   "CORE(regs.pc)",
	"regPSTATE":               "CORE(regs.pstate)",
	"regMPIDR":                "ARM64_SYS_REG(3, 0, 0, 0, 5)",
	"regCacheSelector":        "ARM64_SYS_REG(3, 2, 0, 0, 0)",
	"regPhysicalCount":        "KVM_REG_ARM_PTIMER_CNT",
	"regVirtualCount":         "KVM_REG_ARM_TIMER_CNT",
	"oneRegAddress":           "offsetof(struct kvm_one_reg, addr)",
	"attrAddress":             "offsetof(struct kvm_device_attr, addr)",
	"deviceGICv3":             "KVM_DEV_TYPE_ARM_VGIC_V3",
	"deviceFDField":           "offsetof(struct kvm_create_device, fd)",
	"gicAddresses":            "KVM_DEV_ARM_VGIC_GRP_ADDR",
	"gicDistributor":          "KVM_DEV_ARM_VGIC_GRP_DIST_REGS",
	"gicInterruptCount":       "KVM_DEV_ARM_VGIC_GRP_NR_IRQS",
	"gicControl":              "KVM_DEV_ARM_VGIC_GRP_CTRL",
	"gicRedistributor":        "KVM_DEV_ARM_VGIC_GRP_REDIST_REGS",
	"gicCPUInterface":         "KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS",
	"gicLineLevels":           "KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO",
	"addressOfDistributor":    "KVM_VGIC_V3_ADDR_TYPE_DIST",
	"addressOfRedistributors": "KVM_VGIC_V3_ADDR_TYPE_REDIST",
	"controlInit":             "KVM_DEV_ARM_VGIC_CTRL_INIT",
}

// sharedNames does the same for the constants of every architecture.
var sharedNames = map[string]string{
	"apiVersion":       "KVM_API_VERSION",
	"memReadOnly":      "KVM_MEM_READONLY",
	"runImmediateExit": "offsetof(struct kvm_run, immediate_exit)",
	"runExitReason":    "offsetof(struct kvm_run, exit_reason)",
	"runExit":          "offsetof(struct kvm_run, mmio)",
	"exitIO":           "KVM_EXIT_IO",
	"exitMMIO":         "KVM_EXIT_MMIO",
	"exitShutdown":     "KVM_EXIT_SHUTDOWN",
	"exitSystemEvent":  "KVM_EXIT_SYSTEM_EVENT",
	"memLogDirty":      "KVM_MEM_LOG_DIRTY_PAGES",
	"statsNameSize":    "offsetof(struct kvm_stats_header, name_size)",
	"statsCount":       "offsetof(struct kvm_stats_header, num_desc)",
	"statsFirst":       "offsetof(struct kvm_stats_header, desc_offset)",
	"statsData":        "offsetof(struct kvm_stats_header, data_offset)",
	"statsOffset":      "offsetof(struct kvm_stats_desc, offset)",
	"statsName":        "offsetof(struct kvm_stats_desc, name)",
}

// x86-64 and arm64 lay structures out alike, so either's compiler can check the other's header.
func TestArm64ABIMatchesTheKernelsHeader(t *testing.T) {
	checkABI(t, "abi_linux_arm64.go", arm64Names, "-nostdinc", "-I/usr/aarch64-linux-gnu/include")
}

// checkABI reads our source, and has the C compiler compare each ioctl and each named constant.
func checkABI(t *testing.T, archFile string, archNames map[string]string, flags ...string) {
	program := `#include <linux/kvm.h>
#ifndef KVM_PRE_FAULT_MEMORY // Debian 12's header is too old for it
#define KVM_PRE_FAULT_MEMORY _IOWR(KVMIO, 0xd5, __u64[8])
#endif
#define offsetof __builtin_offsetof
#define CORE(name) (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(name))
enum { none = _IOC_NONE, in = _IOC_WRITE, out = _IOC_READ, inOut = _IOC_READ | _IOC_WRITE };
`
	same := func(name, ours, theirs string) {
		program += fmt.Sprintf("_Static_assert((%s) == (%s), %q);\n", ours, theirs, name)
	}
	for file, names := range map[string]map[string]string{"abi_linux.go": sharedNames, archFile: archNames} {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		found := 0
		for _, m := range regexp.MustCompile(
			`(?m)^\t(\w+) += (?:define\("(\w+)", (\w+), (.*)\)|([^/\n]+))`,
		).FindAllStringSubmatch(string(source), -1) {
			if m[2] != "" {
				same(m[1], fmt.Sprintf("_IOC((unsigned)%s, KVMIO, %s)", m[3], m[4]), "KVM_"+m[2])
			} else if theirs := names[m[1]]; theirs != "" {
				same(m[1], m[5], theirs)
				found++
			}
		}
		if found != len(names) {
			t.Fatalf("%s has %d of the %d named constants:\n%s", file, found, len(names), program)
		}
	}
	cc := exec.Command("gcc", append(flags, "-fsyntax-only", "-xc", "-")...)
	cc.Stdin = strings.NewReader(program)
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("gcc with the headers that scripts/deps installs: %v\n%s", err, output)
	}
}
