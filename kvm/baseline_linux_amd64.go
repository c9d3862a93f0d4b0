package kvm

import (
	"math/bits"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// levels has the features that each of hv.Baselines adds to the one before, as the x86-64 psABI defines them.
var levels = []string{
	"fpu tsc msr pae cx8 apic pge cmov pat clflush mmx fxsr sse sse2 syscall nx lm de pse " +
		"cx16 lahf_lm popcnt pni ssse3 sse4_1 sse4_2",
	"avx avx2 bmi1 bmi2 f16c fma abm movbe xsave ymm_state",
	"avx512f avx512bw avx512cd avx512dq avx512vl opmask_state zmm_state zmm16_state",
}

// emulated are what KVM has offered on every CPU since Linux 5.10. The TSC deadline timer is one, but is left out: the
// APIC's own timer counts at one rate on all hosts.
const emulated = "hypervisor x2apic sep x87_state sse_state " +
	"kvm_nop_io_delay kvmclock kvm_pv_eoi kvm_pv_unhalt kvmclock_stable"

// baselineLeaves describe the CPU, or are masked. The others announce features.
var baselineLeaves = []uint32{
	0, 1, 2, 4, 6, 7, 0xd, 0x40000000, 0x40000001,
	0x80000000, 0x80000001, 0x80000002, 0x80000003, 0x80000004, 0x80000005, 0x80000006, 0x80000008,
}

// limitedTo returns the CPU of a board that has a baseline: all of that level, and nothing more.
func (t cpuid) limitedTo(board hv.Board) (cpuid, error) {
	level := slices.Index(hv.Baselines, board.Baseline)
	needed := strings.Fields(strings.Join(levels[:level+1], " "))
	offered := append(strings.Fields(emulated), needed...)
	var missing []string
	for _, word := range featureWords {
		missing = append(missing, word.names(word.mask(needed)&^word.of(t))...)
	}
	if missing != nil {
		return nil, fault.New(fault.Incompatible,
			"this host's CPU is not %s, since it lacks %s; choose a lower baseline",
			board.Baseline, strings.Join(missing, ", "))
	}
	states := xsaveStates.mask(offered)
	limited := slices.DeleteFunc(slices.Clone(t), func(l leaf) bool {
		return !slices.Contains(baselineLeaves, l.function) || l.function == 7 && l.index > 0 ||
			l.function == 0xd && (!slices.Contains(offered, "xsave") || states>>l.index&1 == 0)
	})
	for i := range limited {
		l := &limited[i]
		switch {
		case l.function == 7:
			l.regs[eax] = 0 // the last index
		case l.function == 0xd && l.index == 1:
			l.regs = [4]uint32{}
		case l.function == 0xd && l.index == 0:
			last := t.lookup(0xd, uint32(bits.Len32(states))-1)
			l.regs[ecx], l.regs[edx] = last[ebx]+last[eax], 0
		case l.function == 0x80000008:
			const virtualBits = 48
			l.regs = [4]uint32{eax: virtualBits<<8 | min(l.regs[eax]&0xff, addressBits(board))}
		}
		for _, word := range featureWords {
			if l.function == word.function && l.index == word.index {
				l.regs[word.reg] &= word.mask(offered)
			}
		}
	}
	return limited, nil
}

// addressBits is the fewest physical address bits that will do. Linux's defence against L1TF needs one to spare.
func addressBits(board hv.Board) uint32 {
	const fewest = 36
	last := board.RAM[len(board.RAM)-1]
	return uint32(max(fewest, bits.Len64(last.Address+uint64(last.Size)-1)+1))
}
