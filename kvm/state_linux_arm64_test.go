package kvm

import (
	"bytes"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

func FuzzArm64State(f *testing.F) {
	registers := encodeRegisters([]register{{regPC, make([]byte, 8)}})
	var seed []byte
	for _, section := range [][]byte{
		registers, make([]byte, 16), registers, make([]byte, 8*len(distributorRegisters)),
		make([]byte, 4), make([]byte, 64), registers, make([]byte, 8*len(privateRegisters(0))),
	} {
		seed = appendSection(seed, section)
	}
	if _, err := decodeState(seed, 1); err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := decodeState(data, 1)
		if err != nil {
			return
		}
		for _, r := range s.vcpus[0].registers {
			if !bytes.Contains(data, r.appendTo(nil)) {
				t.Fatal("the registers are not those of the input")
			}
		}
		new(vm).writeGIC(new(space.Batch), 0, privateRegisters(s.gicCapabilities), s.vcpus[0].gic)
	})
}
