//go:build vm

package kvm

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// savedAgain makes a VM that never runs, from a state or else new, and saves it.
func savedAgain(t *testing.T, cpus int, from []byte) (*hypervisor, []byte, *state) {
	t.Helper()
	fatal := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	h, err := hv.Open(backend)
	fatal(err)
	memory, err := cow.NewMemory(cow.MemoryConfig{Size: 2 << 20, Device: h.Device()})
	fatal(err)
	defer memory.Close()
	board := hv.Board{CPUs: cpus, Memory: memory, RAM: []hv.Region{{Address: 2 << 30, Size: 2 << 20}}}
	var machine hv.VM
	if from == nil {
		machine, err = h.Boot(board, hv.Entry{PC: 2 << 30})
	} else {
		machine, err = h.Load(board, from)
	}
	fatal(err)
	defer machine.Close()
	data, err := machine.Save()
	fatal(err)
	s, err := decodeState(data, cpus) // its slices are parts of data
	fatal(err)
	return h.(*hypervisor), data, s
}

// scrambleGIC gives the registers values that the GIC can hold.
func scrambleGIC(random *rand.Rand, list []gicRegister, values []byte, cpus int) {
	for i, g := range list {
		value := le.Uint64(values[8*i:])
		switch offset := g.attr % privateFrame; {
		case g.group == gicCPUInterface && g.attr == iccPMR:
			value = random.Uint64() & 0xf0
		case g.group == gicCPUInterface && slices.Contains([]uint64{iccAP1R0, iccIGRPEN0, iccIGRPEN1}, g.attr):
			value = random.Uint64() & 1
		case g.group != gicDistributor && g.group != gicRedistributor:
		case offset == gicCTLR:
			value |= 2
		case offset >= gicIROUTER:
			value = hv.Affinity(random.IntN(cpus))
		case offset >= gicICFGR && g.group == gicDistributor:
			value = random.Uint64() & 0xaaaaaaaa
		case offset >= gicIPRIORITYR && offset < gicICFGR:
			value = random.Uint64() & 0xf0f0f0f0
		case offset < gicIPRIORITYR:
			value = uint64(random.Uint32())
		}
		le.PutUint64(values[8*i:], value)
	}
}

// The most vCPUs also make the largest batches, which must fit a space's mailbox.
func TestVMArm64LoadKeepsEveryRegisterAndTheGIC(t *testing.T) {
	const cpus = 64
	const threadPointer, translationBase, lastVector = 0x603000000013de82, 0x603000000013c101, 0x60400000001000d0
	h, data, want := savedAgain(t, cpus, nil)
	random := rand.New(rand.NewPCG(1, 2))
	scrambleGIC(random, distributorRegisters, want.distributor, cpus)
	for _, c := range want.vcpus {
		scrambleGIC(random, h.cpu.gicPrivate, c.gic, cpus)
		le.PutUint32(c.power, random.Uint32N(2)*mpStateStopped)
		c.events[0] = byte(random.IntN(2)) // an SError is pending
		scrambled := 0
		for _, r := range c.registers {
			if slices.Contains([]registerID{regX0, regPC, threadPointer, translationBase, lastVector}, r.id) {
				le.PutUint32(r.value[len(r.value)-8:], random.Uint32()&^0xfff)
				scrambled++
			}
		}
		if scrambled != 5 {
			t.Fatalf("the state has only %d of the 5 sample registers", scrambled)
		}
	}
	_, _, got := savedAgain(t, cpus, data)
	if !bytes.Equal(got.distributor, want.distributor) {
		t.Errorf("the distributor is\n%x, want\n%x", got.distributor, want.distributor)
	}
	for i, c := range got.vcpus {
		if w := want.vcpus[i]; !bytes.Equal(c.gic, w.gic) || !bytes.Equal(c.power, w.power) ||
			c.events[0] != w.events[0] {
			t.Fatalf(
				"CPU %d has\n%x %x %x, want\n%x %x %x",
				i,
				c.gic,
				c.power,
				c.events[0],
				w.gic,
				w.power,
				w.events[0],
			)
		}
		for n, r := range c.registers {
			if w := want.vcpus[i].registers[n]; r.id != w.id || !bytes.Equal(r.value, w.value) {
				t.Fatalf("CPU %d has %v = %x, want %x", i, r.id, r.value, w.value)
			}
		}
	}
}

func TestVMArm64StateOfAnotherCPUIsJudged(t *testing.T) {
	const model, instructionSets = 0x603000000013c000, 0x603000000013c030
	const crc32, atomics = 2, 2 // bytes
	identity := func(s *state, id registerID) []byte {
		return s.identity[slices.IndexFunc(s.identity, func(r register) bool { return r.id == id })].value
	}
	h, original, _ := savedAgain(t, 1, nil)
	changed := func(change func(data []byte, s *state)) []byte {
		data := bytes.Clone(original)
		s, _ := decodeState(data, 1) // it was decoded before
		change(data, s)
		return data
	}
	replace := func(data []byte, old, with uint64) {
		copy(data[bytes.Index(data, encodeWords(old)):], encodeWords(with))
	}
	for reason, data := range map[string][]byte{
		"S3_0_C0_C0_0 differs": changed(func(_ []byte, s *state) { identity(s, model)[1]++ }),
		"S3_0_C0_C6_0 differs": changed(func(_ []byte, s *state) { identity(s, instructionSets)[atomics] |= 0xf0 }),
		"counts time at 12345": changed(func(data []byte, s *state) { replace(data, s.counterHz, 12345) }),
		"S3_7_C15_C15_7":       changed(func(data []byte, _ *state) { replace(data, regMPIDR, regMPIDR|0xffff) }),
	} {
		if err := h.CheckState(data, 1); fault.CodeOf(err) != fault.Incompatible ||
			!strings.Contains(err.Error(), reason) {
			t.Errorf("want %q, got %v", reason, err)
		}
	}
	for size := 0; size < len(original); size += 7 {
		if err := h.CheckState(original[:size], 1); fault.CodeOf(err) != fault.Corrupt {
			t.Fatalf("%d bytes: got %v", size, err)
		}
	}

	// Since Linux 6.7, KVM can hide a feature. The machine's copies must go on hiding it.
	lesser := changed(func(_ []byte, s *state) { identity(s, instructionSets)[crc32] &^= 0x0f })
	if err := h.CheckState(lesser, 1); err != nil {
		t.Log("this host cannot hide a feature:", err)
	} else if _, _, s := savedAgain(t, 1, lesser); identity(s, instructionSets)[crc32]&0x0f != 0 {
		t.Error("the feature came back")
	}
}

func TestVMStateKeepsOnlyRegistersThatTheGuestHad(t *testing.T) {
	const tcr2, pir, features = 0x603000000013c103, 0x603000000013c513, 0x603000000013c03b
	for has, want := range map[uint64]int{0: 1, 1: 2, 0x101: 3} {
		registers := encodeRegisters([]register{{regPC, encodeWords(1)}, {tcr2, encodeWords(2)}, {pir, encodeWords(3)}})
		var data []byte
		for _, section := range [][]byte{
			nil, make([]byte, 16), register{features, encodeWords(has)}.appendTo(nil),
			make([]byte, 8*len(distributorRegisters)), make([]byte, 4), make([]byte, 64),
			registers, make([]byte, 8*len(privateRegisters(0))),
		} {
			data = appendSection(data, section)
		}
		if s, err := decodeState(data, 1); err != nil || len(s.vcpus[0].registers) != want {
			t.Errorf("with the features %#x: %+v, %v", has, s, err)
		}
	}
}
