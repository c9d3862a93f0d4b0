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
	"capIPASize": "KVM_CAP_ARM_VM_IPA_SIZE", "featurePSCI": "1 << KVM_ARM_VCPU_PSCI_0_2", "mpStateStopped": "KVM_MP_STATE_STOPPED",
	"irqTypeShared": "KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT",
	"regSizeShift":  "KVM_REG_SIZE_SHIFT", "regClassMask": "KVM_REG_ARM_COPROC_MASK", "regClassCache": "KVM_REG_ARM_DEMUX",
	"regClassSystem": "KVM_REG_ARM64_SYSREG", "regClassFirmware": "KVM_REG_ARM_FW", "regClassServices": "KVM_REG_ARM_FW_FEAT_BMAP",
	"regX0": "CORE(regs.regs[0])", "regPC": "CORE(regs.pc)", "regPSTATE": "CORE(regs.pstate)",
	"regMPIDR": "ARM64_SYS_REG(3, 0, 0, 0, 5)", "regCacheSelector": "ARM64_SYS_REG(3, 2, 0, 0, 0)",
	"regPhysicalCount": "KVM_REG_ARM_PTIMER_CNT", "regVirtualCount": "KVM_REG_ARM_TIMER_CNT",
	"oneRegAddress": "offsetof(struct kvm_one_reg, addr)", "attrAddress": "offsetof(struct kvm_device_attr, addr)",
	"deviceGICv3": "KVM_DEV_TYPE_ARM_VGIC_V3", "deviceFDField": "offsetof(struct kvm_create_device, fd)",
	"gicAddresses": "KVM_DEV_ARM_VGIC_GRP_ADDR", "gicDistributor": "KVM_DEV_ARM_VGIC_GRP_DIST_REGS", "gicInterruptCount": "KVM_DEV_ARM_VGIC_GRP_NR_IRQS",
	"gicControl": "KVM_DEV_ARM_VGIC_GRP_CTRL", "gicRedistributor": "KVM_DEV_ARM_VGIC_GRP_REDIST_REGS",
	"gicCPUInterface": "KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS", "gicLineLevels": "KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO",
	"addressOfDistributor": "KVM_VGIC_V3_ADDR_TYPE_DIST", "addressOfRedistributors": "KVM_VGIC_V3_ADDR_TYPE_REDIST", "controlInit": "KVM_DEV_ARM_VGIC_CTRL_INIT",
}

// This reads the source, so that it runs on any host. x86-64 and arm64 lay structures out alike.
func TestArm64ABIMatchesTheKernelsHeader(t *testing.T) {
	program := `#include <linux/kvm.h>
#define offsetof __builtin_offsetof
#define CORE(name) (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(name))
enum { none = _IOC_NONE, in = _IOC_WRITE, out = _IOC_READ, inOut = _IOC_READ | _IOC_WRITE };
`
	same := func(name, ours, theirs string) {
		program += fmt.Sprintf("_Static_assert((%s) == (%s), %q);\n", ours, theirs, name)
	}
	for _, file := range []string{"abi_linux.go", "abi_linux_arm64.go"} {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, m := range regexp.MustCompile(`(?m)^\t(\w+) += (?:define\("(\w+)", (\w+), (.*)\)|([^/\n]+))`).FindAllStringSubmatch(string(source), -1) {
			if m[2] != "" {
				same(m[1], fmt.Sprintf("_IOC((unsigned)%s, KVMIO, %s)", m[3], m[4]), "KVM_"+m[2])
			} else if file == "abi_linux_arm64.go" {
				same(m[1], m[5], arm64Names[m[1]])
			}
		}
	}
	if strings.Count(program, "_Static_assert") <= len(arm64Names) {
		t.Fatal("the definitions were not found:\n" + program)
	}
	cc := exec.Command("gcc", "-fsyntax-only", "-nostdinc", "-I/usr/aarch64-linux-gnu/include", "-xc", "-")
	cc.Stdin = strings.NewReader(program)
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("gcc with linux-libc-dev-arm64-cross, which scripts/deps installs: %v\n%s", err, output)
	}
}
