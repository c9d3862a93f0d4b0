package kvm

import (
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// richHost has every feature there could be, and 52 address bits.
func richHost() cpuid {
	all := [4]uint32{^uint32(0), ^uint32(0), ^uint32(0), ^uint32(0)}
	t := cpuid{{function: 0x80000008, regs: [4]uint32{57<<8 | 52, ^uint32(0)}}, {function: 0x80000021, regs: all}}
	for _, word := range featureWords {
		if t.lookup(word.function, word.index) != all {
			t = append(t, leaf{function: word.function, index: word.index, regs: all})
		}
	}
	for index, place := range map[uint32][2]uint32{2: {256, 576}, 7: {1024, 1664}, 9: {8, 2688}} {
		t = append(t, leaf{function: 0xd, index: index, regs: [4]uint32{place[0], place[1]}})
	}
	return t
}

func baselineBoard(baseline string) hv.Board {
	return hv.Board{Baseline: baseline, RAM: []hv.Region{{Size: 1 << 30}}}
}

func TestBaselinesAreThoseOfThePsABI(t *testing.T) {
	// ECX of leaf 1, EBX of leaf 7, and the XSAVE states with their size.
	for baseline, want := range map[string][4]uint32{
		"x86-64-v2": {0x80b82201, 0, 0, 0},
		"x86-64-v3": {0xb4f83201, 0x128, 7, 832},
		"x86-64-v4": {0xb4f83201, 0xd0030128, 0xe7, 2688},
	} {
		cpu, err := richHost().limitedTo(baselineBoard(baseline))
		states := cpu.lookup(0xd, 0)
		got := [4]uint32{cpu.lookup(1, 0)[ecx], cpu.lookup(7, 0)[ebx], states[eax], states[ecx]}
		if err != nil || got != want {
			t.Errorf("%s: got %#x, want %#x (%v)", baseline, got, want, err)
		}
		if sizes := cpu.lookup(0x80000008, 0); sizes != [4]uint32{48<<8 | 36} {
			t.Errorf("%s: leaf 0x80000008 is %#x", baseline, sizes)
		}
		if slices.ContainsFunc(cpu, func(l leaf) bool { return l.function == 0x80000021 || l.index == 9 }) {
			t.Errorf("%s keeps a leaf of the host's: %#x", baseline, cpu)
		}
	}
}

func TestEveryFeatureOfALevelHasABit(t *testing.T) {
	for _, name := range strings.Fields(emulated + " " + strings.Join(levels, " ")) {
		if !slices.ContainsFunc(featureWords, func(w featureWord) bool { return w.mask([]string{name}) != 0 }) {
			t.Errorf("%s is in no word", name)
		}
	}
}

func TestAHostBelowTheBaselineIsRefusedByName(t *testing.T) {
	v2, _ := richHost().limitedTo(baselineBoard("x86-64-v2"))
	v3, _ := richHost().limitedTo(baselineBoard("x86-64-v3"))
	_, refused := v3.limitedTo(baselineBoard("x86-64-v4"))
	for want, err := range map[string]error{
		"lacks avx512f, avx512dq, avx512cd, avx512bw, avx512vl,": refused,
		"lacks: fma, movbe, xsave, avx, f16c, bmi1, avx2, bmi2,": v3.checkRunsOn(v2),
	} {
		if fault.CodeOf(err) != fault.Incompatible || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	if err := v2.checkRunsOn(v3); err != nil {
		t.Error(err)
	}
}
