package records

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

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

func TestANewerHomeIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "home.json")
	if err := errors.Join(
		CheckHome(path),
		CheckHome(path),
		os.WriteFile(path, []byte(`{"version": 2}`), 0),
	); err != nil {
		t.Fatal(err)
	}
	if err := CheckHome(path); fault.CodeOf(err) != fault.Incompatible {
		t.Errorf("got %v", err)
	}
}
