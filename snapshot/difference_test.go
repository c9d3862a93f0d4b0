package snapshot

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func difference(t tester, s *Store, name, base string) []byte {
	t.Helper()
	var out bytes.Buffer
	must(t, get(t, s, name).ExportDifference(ctx, &out, get(t, s, base)))
	return out.Bytes()
}

func TestADifferenceRebuildsItsSnapshotInAnotherStore(t *testing.T) {
	kinds := [][]byte{make([]byte, pageSize), noise(1, 1), noise(2, 1), noise(3, 1)}
	rapid.Check(t, func(t *rapid.T) {
		draw := func(name string) []byte {
			pages := rapid.IntRange(23, 24).Draw(t, "pages")
			data := slices.Concat(rapid.SliceOfN(rapid.SampledFrom(kinds), pages, pages).Draw(t, name)...)
			return data[:len(data)-100]
		}
		here, there := open(t, tempDir(t)), open(t, tempDir(t))
		before, after := draw("before"), draw("after")
		save(t, here, "before", before)
		save(t, here, "after", after)
		_, err := there.Import(ctx, named("before"), bytes.NewReader(exported(t, here, "before")), ImportOptions{})
		must(t, err)
		base := get(t, there, "before")
		changes := bytes.NewReader(difference(t, here, "after", "before"))
		_, err = there.Import(ctx, named("after"), changes, ImportOptions{Base: base})
		must(t, err)
		must(t, base.Close())
		must(t, there.Remove(named("before")))
		must(t, there.Collect(ctx))
		wantStored(t, there, "after", after)
	})
}

func TestADifferenceHoldsOnlyChangesAndFitsOnlyItsBase(t *testing.T) {
	s, before := open(t, tempDir(t)), noise(1, 512)
	after := slices.Clone(before)
	copy(after[7*pageSize:], noise(2, 3))
	clear(after[100*pageSize : 400*pageSize])
	save(t, s, "before", before)
	save(t, s, "after", after)
	changes := difference(t, s, "after", "before")
	if len(changes) < 3*pageSize || len(changes) > 4*pageSize {
		t.Errorf("3 new pages took %d bytes", len(changes))
	}
	try := func(data []byte, base *Snapshot) error {
		_, err := s.Import(ctx, named("new"), bytes.NewReader(data), ImportOptions{Base: base})
		return err
	}
	wantCode(t, try(changes, get(t, s, "after")), fault.Conflict, "another snapshot")
	wantCode(t, try(changes, nil), fault.Invalid, "not an exported")
	wantCode(t, try(exported(t, s, "after"), get(t, s, "before")), fault.Invalid, "not a difference")
	for size := 0; size < len(changes); size += 13 {
		wantCode(t, try(changes[:size], get(t, s, "before")), fault.Corrupt, "")
	}
	must(t, try(changes, get(t, s, "before")))
	wantStored(t, s, "new", after)
}
