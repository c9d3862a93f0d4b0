package images

import (
	"bytes"
	"slices"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// get unwraps a call that must succeed: get(m.Get(name))(t).
func get[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		must(t, err)
		return value
	}
}

func TestTable(t *testing.T) {
	file := testimage.Convert(t, testimage.Build(t, "", image.Config{}, []testimage.File{}))
	content := make([]byte, file.Size)
	get(file.ReadAt(content, 0))(t)
	gap := make([]byte, 512)
	for slot, want := range [][]byte{
		slices.Concat(gap, content, gap), slices.Concat(gap, content, gap), make([]byte, file.Size),
	} {
		got := bytes.Repeat([]byte{0xff}, len(want))
		if n := get(
			Table{file, file}.ReadAt(got, guest.ImageOffset(slot)-512),
		)(
			t,
		); n != len(want) ||
			!bytes.Equal(got, want) {
			t.Errorf("slot %d reads wrongly", slot)
		}
	}
}

func TestAnImageStaysOpenWhileItIsPinnedOrRecorded(t *testing.T) {
	store := get(image.Open(t.TempDir(), ""))(t)
	digest := get(
		store.Get(t.Context(), testimage.Build(t, "", image.Config{}, []testimage.File{}), image.Options{}),
	)(
		t,
	).Digest
	recorded := false
	p := New(store, func(string) bool { return recorded })
	defer p.Close()
	unpin, unpinAgain := p.Pin(digest), p.Pin(digest)
	table := get(p.Table([]string{digest, digest}))(t)
	if table[0] != table[1] {
		t.Error("the image was opened twice")
	}
	wantInUse := func(want bool) {
		t.Helper()
		must(t, p.CloseUnused(digest))
		if _, err := table[0].ReadAt(make([]byte, 1), 0); p.InUse(digest) != want || (err == nil) != want {
			t.Errorf("in use: %v, want %v; a read gave %v", p.InUse(digest), want, err)
		}
	}
	unpin()
	wantInUse(true)
	recorded = true
	unpinAgain()
	wantInUse(true)
	recorded = false
	wantInUse(false)
}
