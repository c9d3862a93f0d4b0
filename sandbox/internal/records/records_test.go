package records

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestStore(t *testing.T) {
	s := &Store{Dir: t.TempDir()}
	unsynced := func() (ids []any) {
		for id := range s.unsynced.Range {
			ids = append(ids, id)
		}
		return ids
	}
	if err := errors.Join(s.Write("a", 1), s.Write("b", 2), s.Write("a", 3), s.Remove("b"), s.Remove("b")); err != nil {
		t.Fatal(err)
	}
	if got := unsynced(); !slices.Equal(got, []any{"a"}) {
		t.Errorf("waiting for a sync: %v", got)
	}
	if err := errors.Join(s.SyncAll(), s.Sync("b")); err != nil || len(unsynced()) > 0 {
		t.Errorf("got %v, leaving %v", err, unsynced())
	}
	ids, err := s.Recover()
	if data, _ := os.ReadFile(s.Path("a")); err != nil || !slices.Equal(ids, []string{"a"}) || string(data) != "3" {
		t.Errorf("found %q, holding %q: %v", ids, data, err)
	}
}

func TestDecode(t *testing.T) {
	for text, want := range map[string]fault.Code{
		`{"version": 1, "n": 1}`: "", `{"version": 2, "n": "new"}`: fault.Incompatible,
		`{"n": 1}`: fault.Corrupt, `{"version": 1, "n": "one"}`: fault.Corrupt, `{"vers`: fault.Corrupt,
	} {
		if err := Decode("it", []byte(text), new(struct{ N int })); fault.CodeOf(err) != want {
			t.Errorf("%s gave %v, want the code %q", text, err, want)
		}
	}
}

func TestAHomeKeepsItsFirstID(t *testing.T) {
	path := filepath.Join(t.TempDir(), "home.json")
	for _, fresh := range []string{"first", "second"} {
		if id, err := HomeID(path, fresh); id != "first" || err != nil {
			t.Errorf("got %q, %v", id, err)
		}
	}
}
