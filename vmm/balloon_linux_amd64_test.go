package vmm

import (
	"bytes"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hugepage"
)

func TestOnlyAMachineWithABalloonNeedsTheNewerFormat(t *testing.T) {
	plain := must(Config{Network: true}.shape())(t)
	if devices := len(
		newBoard(plain, machineState{}.Serial, nil, nil, wiring{}).virtio,
	); plain.version() != 1 ||
		devices != 3 {
		t.Errorf("a plain machine has format %d and %d devices", plain.version(), devices)
	}
	reporting := must(Config{FreePageReporting: true}.shape())(t)
	if reporting.version() != 2 {
		t.Errorf("a machine with free page reporting has format %d", reporting.version())
	}
}

func TestDiscardKeepsToWholeHugePagesOfRAM(t *testing.T) {
	const huge, size = hugepage.Size, 5 * hugepage.Size
	for _, strategy := range []cow.Strategy{cow.Spaces, cow.Files} {
		memory := must(cow.NewMemory(cow.MemoryConfig{Size: size, Strategy: strategy, Dir: t.TempDir()}))(t)
		defer memory.Close()
		want := bytes.Repeat([]byte{1}, size)
		must(memory.WriteAt(want, 0))(t)
		ram, pages := guestMemory{memory, ramRegions(size)}, hugepage.New(memory.Mapping(), size)
		start := int64(ram.regions[0].Address)

		for _, outside := range []cow.Extent{
			{Offset: start + 4*huge, Length: 2 * huge}, {Offset: start - huge, Length: 2 * huge},
			{Offset: start + size, Length: huge}, {Offset: 1<<63 - huge, Length: 2 * huge},
		} {
			if ram.discard(pages, []cow.Extent{{Offset: start, Length: huge}, outside}) == nil {
				t.Errorf("%s: %+v was accepted", strategy, outside)
			}
		}
		check(t, ram.discard(pages, []cow.Extent{
			{Offset: start + 1, Length: 3*huge - 2}, {Offset: start + 4*huge, Length: huge - 1}, {Offset: start},
		}))
		clear(want[huge : 2*huge])
		got := make([]byte, size)
		if must(memory.ReadAt(got, 0))(t); !bytes.Equal(got, want) {
			t.Errorf("%s: %d bytes were discarded, want the second huge page", strategy, bytes.Count(got, []byte{0}))
		}
	}
}
