//go:build vm && linux

package snapshot

import (
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestVMRealFullDisk(t *testing.T) {
	dir := vmtest.SmallDisk(t, "2m")
	if dir == "" {
		return
	}
	s := open(t, dir)
	first := noise(1, 300)
	save(t, s, "first", first)
	_, err := s.Replace(ctx, named("first"), holding(dense(noise(2, 300))))
	wantCode(t, err, fault.Exhausted, "no space")
	wantStored(t, s, "first", first)
	second := everyOther(first, 3)
	save(t, s, "second", second)
	must(t, s.Remove(named("first")))
	wantCode(t, s.Collect(ctx), fault.Exhausted, "no space")
	wantStored(t, s, "second", second)
	removeAll(t, s)
}
