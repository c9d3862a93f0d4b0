//go:build vm && linux

package vmm

import (
	"errors"
	"io"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// withTemplateIn has the test's guests come from a copy of the template that a strategy holds.
func withTemplateIn(t *testing.T, strategy cow.Strategy) {
	check(t, newGuest(t).Close())
	usual := template.Checkpoint
	template.Checkpoint = must(Restore(t.Context(), RestoreConfig{
		State: must(usual.State())(t), Strategy: strategy, Dir: t.TempDir(),
		Disks: []Disk{{Writable: must(usual.Disk(0).Writable.Fork())(t)}, usual.Disk(1)},
		Fill: func(ram cow.RAM) error {
			buffer := make([]byte, 2<<20)
			for _, e := range must(usual.Memory().Extents())(t) {
				must(
					io.CopyBuffer(
						io.NewOffsetWriter(ram, e.Offset),
						io.NewSectionReader(usual.Memory(), e.Offset, e.Length),
						buffer,
					),
				)(
					t,
				)
			}
			return nil
		},
	}))(t)
	t.Cleanup(func() {
		check(t, template.Close())
		template.Checkpoint = usual
	})
}

// Package sandbox's tests cover more of these strategies. Here, devices write while guests fork.
func TestVMWithFileMemory(t *testing.T) {
	for _, strategy := range []cow.Strategy{cow.Files, cow.Workers} {
		t.Run(string(strategy), func(t *testing.T) {
			withTemplateIn(t, strategy)
			check(
				t,
				template.Rehearse(func(*Machine) error { return errors.New("file memory has no use for a rehearsal") }),
			)
			t.Run("streams", TestVMStreamsAndDiskRequestsSurviveForks)
			t.Run("freed", TestVMFreedMemoryGoesBackAndTheRestStays)
			t.Run("mid-report", TestVMForksInMidReportKeepEveryPageInUse)
		})
	}
}
