package kvm

import (
	"math/bits"
	"slices"
)

// leaf mirrors struct kvm_cpuid_entry2.
type leaf struct {
	function, index, flags uint32
	regs                   [4]uint32
}

// Indexes of leaf.regs.
const (
	eax = iota
	ebx
	ecx
	edx
)

const (
	maxLeaves   = 256     // KVM_MAX_CPUID_ENTRIES
	tscDeadline = 1 << 24 // in ECX of leaf 1: the timer that stands in for a PIT
)

type cpuid []leaf

// decodeCPUID reads a struct kvm_cpuid2.
func decodeCPUID(data []byte) (table cpuid, ok bool) {
	if len(data) < 8 {
		return nil, false
	}
	count := int(le.Uint32(data))
	if count > maxLeaves || len(data) < 8+count*cpuidEntrySize {
		return nil, false
	}
	table = make(cpuid, count)
	for i := range table {
		word := func(n int) uint32 { return le.Uint32(data[8+i*cpuidEntrySize+4*n:]) }
		table[i] = leaf{word(0), word(1), word(2), [4]uint32{word(3), word(4), word(5), word(6)}}
	}
	return table, true
}

func (t cpuid) encode() []byte {
	data := le.AppendUint64(make([]byte, 0, 8+len(t)*cpuidEntrySize), uint64(len(t)))
	for _, l := range t {
		r := l.regs
		for _, word := range [cpuidEntrySize / 4]uint32{l.function, l.index, l.flags, r[eax], r[ebx], r[ecx], r[edx]} {
			data = le.AppendUint32(data, word)
		}
	}
	return data
}

func (t cpuid) lookup(function, index uint32) [4]uint32 {
	for _, l := range t {
		if l.function == function && l.index == index {
			return l.regs
		}
	}
	return [4]uint32{}
}

// hidden are the features whose state a fork would not carry, or that would leak the host's.
var hidden = []struct {
	function, index uint32
	reg             int
	mask            uint32
}{
	{1, 0, ecx, 1<<3 | 1<<5 | 1<<15},           // MONITOR, VMX, PDCM
	{1, 0, edx, 1<<7 | 1<<12 | 1<<14},          // MCE, MTRR, MCA
	{7, 0, ebx, 1<<2 | 1<<14 | 1<<25},          // SGX, MPX, processor trace
	{7, 0, ecx, 1<<5 | 1<<7 | 1<<30},           // WAITPKG, shadow stacks, SGX launch control
	{7, 0, edx, 1<<19 | 1<<20 | 1<<22 | 3<<24}, // LBR, indirect branch tracking, AMX
	{0xa, 0, eax, ^uint32(0)},                  // performance counters
	{0x80000001, 0, ecx, 1<<2 | 1<<23},         // SVM, performance counters
	{0x80000001, 0, edx, 1<<7 | 1<<12 | 1<<14},
	{0x80000022, 0, eax, ^uint32(0)},
	// Without an invariant TSC Linux keeps time by kvmclock, which survives a change of host.
	{0x80000007, 0, edx, 1 << 8},
	// Of KVM's own: the legacy clock, and asynchronous page faults, whose queue cannot be saved.
	{0x40000001, 0, eax, 1<<0 | 1<<4 | 1<<10 | 1<<14},
}

// forGuests turns what KVM supports into what we offer.
func (t cpuid) forGuests() cpuid {
	t = slices.DeleteFunc(t, func(l leaf) bool { return l.function == 0xb || l.function == 0x1f }) // see forCPU
	for i := range t {
		l := &t[i]
		for _, h := range hidden {
			if h.function == l.function && h.index == l.index {
				l.regs[h.reg] &^= h.mask
			}
		}
		if l.function == 1 {
			l.regs[ecx] |= tscDeadline | 1<<31 // hypervisor
		}
	}
	return t
}

// forCPU adds the topology: one package of cores with one thread each.
func (t cpuid) forCPU(id, count uint32) cpuid {
	const significantIndex, hyperThreading = 1, 1 << 28
	coreBits := uint32(bits.Len32(count - 1))
	t = slices.Concat(t, cpuid{
		{0xb, 0, significantIndex, [4]uint32{0, 1, 1 << 8, id}},
		{0xb, 1, significantIndex, [4]uint32{coreBits, count, 2<<8 | 1, id}},
		{0xb, 2, significantIndex, [4]uint32{0, 0, 2, id}},
	})
	for i := range t {
		switch r := &t[i].regs; t[i].function {
		case 1:
			r[ebx] = r[ebx]&0xffff | 1<<coreBits<<16 | id<<24
			r[edx] |= hyperThreading
		case 4, 0x8000001d: // caches: only the third level is shared
			if r[eax] &= 0x3fff; r[eax]>>5&7 == 3 {
				r[eax] |= (count - 1) << 14
			}
			if t[i].function == 4 && r[eax] != 0 {
				r[eax] |= (1<<coreBits - 1) << 26
			}
		case 0x80000008:
			r[ecx] = coreBits<<12 | (count - 1)
		case 0x8000001e:
			*r = [4]uint32{id, id, 0, 0}
		}
	}
	return t
}

func (t cpuid) vendor() string {
	r := t.lookup(0, 0)
	return string(le.AppendUint32(le.AppendUint32(le.AppendUint32(nil, r[ebx]), r[edx]), r[ecx]))
}
