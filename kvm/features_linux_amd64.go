package kvm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A featureWord is a CPUID register in which a guest may rely on every bit that it was offered.
type featureWord struct {
	function, index uint32
	reg             int
	bits            string // their names from bit 0, as in /proc/cpuinfo where it has them; "-" is unnamed
}

var xsaveStates = featureWord{0xd, 0, eax,
	"x87_state sse_state ymm_state - - opmask_state zmm_state zmm16_state - pkru_state"}

var featureWords = []featureWord{
	{1, 0, ecx, "pni pclmulqdq - - - - - - - ssse3 - - fma cx16 - - " +
		"- pcid - sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave - avx f16c rdrand hypervisor"},
	{1, 0, edx, "fpu vme de pse tsc msr pae - cx8 apic - sep - pge - cmov " +
		"pat pse36 - clflush - - - mmx fxsr sse sse2 ss"},
	{7, 0, ebx, "fsgsbase tsc_adjust - bmi1 hle avx2 fdp_excptn_only smep bmi2 erms invpcid rtm - zero_fcs_fds - - " +
		"avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb - avx512pf avx512er avx512cd sha_ni " +
		"avx512bw avx512vl"},
	{7, 0, ecx, "- avx512vbmi umip pku - - avx512_vbmi2 - gfni vaes vpclmulqdq avx512_vnni avx512_bitalg - " +
		"avx512_vpopcntdq - la57 - - - - - rdpid - bus_lock_detect cldemote - movdiri movdir64b"},
	{7, 0, edx, "- - avx512_4vnniw avx512_4fmaps fsrm - - - avx512_vp2intersect - md_clear - - - serialize - " +
		"tsxldtrk - - - - - - avx512_fp16 - - spec_ctrl intel_stibp flush_l1d arch_capabilities - spec_ctrl_ssbd"},
	{7, 1, eax, "sha512 sm3 sm4 - avx_vnni avx512_bf16 - cmpccxadd - - fzrm fsrs fsrc - - - " +
		"- - - - - amx_fp16 - avx_ifma - - lam"},
	{7, 1, edx, "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16 - - - " +
		"prefetchiti - - - - avx10"},
	xsaveStates,
	{0xd, 1, eax, "xsaveopt xsavec xgetbv1 xsaves xfd"},
	{0x40000001, 0, eax, "- kvm_nop_io_delay - kvmclock - kvm_steal_time kvm_pv_eoi kvm_pv_unhalt - " +
		"kvm_pv_tlb_flush - kvm_pv_send_ipi kvm_poll_control kvm_pv_sched_yield - - - - - - - - - - kvmclock_stable"},
	{0x80000001, 0, ecx, "lahf_lm cmp_legacy - - cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw - xop - - - - " +
		"fma4 - - - - tbm topoext"},
	{0x80000001, 0, edx, "- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - - fxsr_opt pdpe1gb rdtscp - " +
		"lm 3dnowext 3dnow"},
}

func (w featureWord) of(t cpuid) uint32 { return t.lookup(w.function, w.index)[w.reg] }

// mask has the bits of those features that are in this word.
func (w featureWord) mask(features []string) (mask uint32) {
	for bit, name := range strings.Fields(w.bits) {
		if slices.Contains(features, name) {
			mask |= 1 << bit
		}
	}
	return mask
}

func (w featureWord) names(mask uint32) (names []string) {
	for bit := range 32 {
		if mask>>bit&1 == 0 {
			continue
		}
		if known := strings.Fields(w.bits); bit < len(known) && known[bit] != "-" {
			names = append(names, known[bit])
		} else {
			names = append(names, fmt.Sprintf("CPUID.%#x.%d.e%cx[%d]", w.function, w.index, 'a'+w.reg, bit))
		}
	}
	return names
}

const (
	sameCPU           = "restore it on a host with the same kind of CPU"
	sameCPUOrBaseline = sameCPU + ", or create the sandbox with a --cpu-baseline that both hosts meet"
)

// checkRunsOn fails if a guest that saw t could break on host.
func (t cpuid) checkRunsOn(host cpuid) error {
	if want, have := t.vendor(), host.vendor(); want != have {
		return fault.New(fault.Incompatible, "the machine was saved on a %q CPU, and this one is %q; %s",
			want, have, sameCPU)
	}
	var missing []string
	for _, word := range featureWords {
		missing = append(missing, word.names(word.of(t)&^word.of(host))...)
	}
	if missing != nil {
		return fault.New(fault.Incompatible, "the machine uses CPU features that this host lacks: %s; %s",
			strings.Join(missing, ", "), sameCPUOrBaseline)
	}
	if want, have := t.lookup(0x80000008, 0)[eax]&0xff, host.lookup(0x80000008, 0)[eax]&0xff; want > have {
		return fault.New(fault.Incompatible,
			"the machine's CPU has %d physical address bits, and this host's has %d; %s", want, have, sameCPUOrBaseline)
	}
	return nil
}

// dropUnusedStates edits a struct kvm_xsave. Older kernels mark states there that only their host has, and another
// host would refuse those.
func (t cpuid) dropUnusedStates(xsave []byte) {
	const header, legacyStates = 512, 3
	le.PutUint64(xsave[header:], le.Uint64(xsave[header:])&uint64(xsaveStates.of(t)|legacyStates))
}
