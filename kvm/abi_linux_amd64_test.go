package kvm

import "testing"

var amd64Names = map[string]string{
	"capTSCControl":         "KVM_CAP_TSC_CONTROL",
	"capSplitIRQChip":       "KVM_CAP_SPLIT_IRQCHIP",
	"capPMU":                "KVM_CAP_PMU_CAPABILITY",
	"pmuDisable":            "KVM_PMU_CAP_DISABLE",
	"routeMSI":              "KVM_IRQ_ROUTING_MSI",
	"cpuidEntrySize":        "sizeof(struct kvm_cpuid_entry2)",
	"msrEntrySize":          "sizeof(struct kvm_msr_entry)",
	"segmentSize":           "sizeof(struct kvm_segment)",
	"regsRSI":               "offsetof(struct kvm_regs, rsi)",
	"regsRIP":               "offsetof(struct kvm_regs, rip)",
	"regsRFLAGS":            "offsetof(struct kvm_regs, rflags)",
	"sregsGDT":              "offsetof(struct kvm_sregs, gdt)",
	"sregsCR0":              "offsetof(struct kvm_sregs, cr0)",
	"sregsCR3":              "offsetof(struct kvm_sregs, cr3)",
	"sregsCR4":              "offsetof(struct kvm_sregs, cr4)",
	"sregsEFER":             "offsetof(struct kvm_sregs, efer)",
	"sregsAPICBase":         "offsetof(struct kvm_sregs, apic_base)",
	"eventsFlags":           "offsetof(struct kvm_vcpu_events, flags)",
	"eventsValidNMIPending": "KVM_VCPUEVENT_VALID_NMI_PENDING",
}

func TestAmd64ABIMatchesTheKernelsHeader(t *testing.T) { checkABI(t, "abi_linux_amd64.go", amd64Names) }
