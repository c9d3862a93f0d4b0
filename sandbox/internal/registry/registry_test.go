package registry

import (
	"slices"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type number int

func (number) Keys() (id, name string) { return "id", "a" }

func reserve(t *testing.T, r *Registry[number], pick Namer) []string {
	t.Helper()
	names, err := r.Reserve(pick)
	if err != nil {
		t.Fatal(err)
	}
	return names
}

func TestGeneratedNamesAreFreeAndValidAtAnyDepth(t *testing.T) {
	r, now := New[number](), time.Unix(1_000_062_446, 0)
	for _, want := range [][]string{
		{"web-explore-624461", "web-explore-624462"}, {"web-explore-624471", "web-explore-624472"},
	} {
		if got := reserve(t, r, BranchNames("web", 2, now)); !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	name := "web"
	for range 100 {
		name = reserve(t, r, ForkNames(name, 1))[0]
		if err := CheckName("sandbox", name); err != nil {
			t.Fatal(err)
		}
	}
	reserve(t, r, BranchNames(name, types.MaxChildren, now))
}

func TestANameIsTakenFromReserveToRelease(t *testing.T) {
	r := New[number]()
	reserve(t, r, Exactly("a"))
	if _, err := r.Reserve(Exactly("b", "a")); fault.CodeOf(err) != fault.Exists || r.Taken() != 1 {
		t.Fatalf("got %v, with %d names taken", err, r.Taken())
	}
	if r.ByName("a") != 0 || len(r.All()) > 0 {
		t.Error("a name that is only reserved has an entry")
	}
	r.Add(7)
	reserve(t, r, Exactly("b"))
	r.Rename("a", "b")
	r.Release(reserve(t, r, Exactly("a"))...)
	if r.ByName("a") != 0 || r.ByName("b") != 7 || r.ByID("id") != 7 {
		t.Error("the entry did not follow its new name")
	}
	r.Release("b")
	if r.ByID("id") != 0 || r.Taken() > 0 {
		t.Error("the entry outlived its name")
	}
}
