package kvm

import (
	"bytes"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func sampleHost() *hypervisor {
	table := cpuid{
		{regs: [4]uint32{1, le.Uint32([]byte("Auth")), le.Uint32([]byte("cAMD")), le.Uint32([]byte("enti"))}},
		{function: 7, regs: [4]uint32{ebx: 0x0f}},
		{function: 1, regs: [4]uint32{ecx: tscDeadline}},
	}
	return &hypervisor{cpu: hostCPU{cpuid: table, tscKHz: 3_000_000, resetValue: map[uint32]uint64{0x174: 0}}}
}

func sampleState(t testing.TB, change func(*state)) []byte {
	s := &state{
		archVM: archVM{newIOAPIC(), sampleHost().cpu.cpuid, 3_000_000},
		vcpus:  []vcpuState{{msrs: []msr{{0x174, 16}}, deadline: 9}},
	}
	for _, part := range vcpuParts {
		s.vcpus[0].parts = append(s.vcpus[0].parts, make([]byte, part[0].size()))
	}
	change(s)
	data, err := s.encode()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestStateFromAnotherCPUIsRefusedByCause(t *testing.T) {
	fewer := sampleState(t, func(s *state) { s.cpuid[1].regs[ebx] = 0x01 })
	if err := sampleHost().CheckState(fewer, 1); err != nil {
		t.Errorf("a guest with fewer features: %v", err)
	}
	timeless := sampleState(t, func(s *state) { s.cpuid[2].regs[ecx], s.tscKHz = 0, 2_000_000 })
	if err := sampleHost().CheckState(timeless, 1); err != nil {
		t.Errorf("a guest whose timer does not count the TSC: %v", err)
	}
	for want, change := range map[string]func(*state){
		"lacks: avx2, sha_ni;": func(s *state) { s.cpuid[1].regs[ebx] |= 1<<5 | 1<<29 },
		"CPUID.0x7.0.edx[0]":   func(s *state) { s.cpuid[1].regs[edx] = 1 },
		`"GenuenticAMD"`:       func(s *state) { s.cpuid[0].regs[ebx] = le.Uint32([]byte("Genu")) },
		"2000000 kHz":          func(s *state) { s.tscKHz = 2_000_000 },
		"MSR 0x48":             func(s *state) { s.vcpus[0].msrs[0].index = 0x48 },
	} {
		if err := sampleHost().CheckState(sampleState(t, change), 1); fault.CodeOf(err) != fault.Incompatible ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	for _, damaged := range [][]byte{nil, fewer[:len(fewer)-1], append(fewer, 0)} {
		if err := sampleHost().CheckState(damaged, 1); fault.CodeOf(err) != fault.Corrupt {
			t.Errorf("%d of %d bytes: got %v", len(damaged), len(fewer), err)
		}
	}
}

func TestStateWithAMDCountersLoadsWithoutThem(t *testing.T) {
	old := sampleState(t, func(s *state) { s.vcpus[0].msrs = []msr{{0xc0010004, 0xffff}, {0x174, 16}} })
	s, err := decodeState(old, 1)
	if err != nil || len(s.vcpus[0].msrs) != 1 || sampleHost().CheckState(old, 1) != nil || holdsState(0xc0010004) {
		t.Errorf("got %+v, %v", s.vcpus[0].msrs, err)
	}
}

func TestIOAPICKeepsAnEdgeThatCameWhileMasked(t *testing.T) {
	c := newIOAPIC()
	if c.admit(5) || c.Pending != 1<<5 {
		t.Fatalf("a masked pin was admitted, or forgotten: %#x", c.Pending)
	}
	for register, value := range map[uint32]uint32{firstEntry + 10: 0x31, firstEntry + 11: 2 << 24} {
		c.write(ioapicSelect, register)
		if c.write(ioapicWindow, value); c.read(ioapicWindow) != value {
			t.Errorf("register %#x reads %#x", register, c.read(ioapicWindow))
		}
	}
	if address, data := c.message(5); !c.admit(5) || address != 0xfee02000 || data != 0x31 {
		t.Errorf("the message is %#x, %#x", address, data)
	}
}

func FuzzState(f *testing.F) {
	f.Add(sampleState(f, func(*state) {}))
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = sampleHost().CheckState(data, 1)
		s, err := decodeState(data, 1)
		if err != nil {
			return
		}
		first, _ := s.encode()
		if s, err = decodeState(first, 1); err != nil {
			t.Fatal(err)
		}
		if second, _ := s.encode(); !bytes.Equal(first, second) {
			t.Fatal("the state changed on its way through")
		}
		for pin := range uint32(ioapicPins) { // a stored selector is as distrusted as a guest's
			s.write(ioapicWindow, s.read(ioapicWindow)+pin)
			s.message(int(pin))
		}
	})
}
