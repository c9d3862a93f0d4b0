package history

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/tasks"
)

// A fake counts its holders.
type fake struct {
	holders atomic.Int32
	lost    atomic.Bool
}

func newFake() (*fake, error) {
	f := new(fake)
	f.Retain()
	return f, nil
}

func (f *fake) Retain()    { f.holders.Add(1) }
func (f *fake) Release()   { f.holders.Add(-1) }
func (f *fake) Lost() bool { return f.lost.Load() }

func TestSurplusKeepsTheLatestAndWhatIsSafe(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []*entry[*fake]
		for _, durable := range rapid.SliceOfN(rapid.Bool(), 0, 40).Draw(t, "durable") {
			all = append(all, &entry[*fake]{durable: durable})
		}
		durable := func(list []*entry[*fake]) []*entry[*fake] {
			return slices.DeleteFunc(slices.Clone(list), func(c *entry[*fake]) bool { return !c.durable })
		}
		keep, drop := surplus(all)
		if !slices.Equal(latest(keep), latest(all)) || !slices.Equal(durable(keep), latest(durable(all))) ||
			len(keep)+len(drop) != len(all) || len(keep)-len(durable(keep)) > Kept {
			t.Fatalf("kept %d and dropped %d", len(keep), len(drop))
		}
	})
}

type fixture struct {
	List[*fake]
	deleted sync.Map
}

func newFixture() *fixture {
	f := new(fixture)
	f.Saves, f.Cleanups, f.Delete = new(tasks.Group), new(tasks.Group), func(id string) { f.deleted.Store(id, true) }
	return f
}

func (f *fixture) add(id string, save func(context.Context) error) (*fake, Pending) {
	snapshot, _ := newFake()
	return snapshot, f.Add(context.Background(), Record{ID: id}, snapshot, save)
}

func (f *fixture) wantGone(t *testing.T, id string, snapshot *fake) {
	t.Helper()
	if _, deleted := f.deleted.Load(id); !deleted || snapshot.holders.Load() != 0 {
		t.Errorf("%s has %d holders; deleted from disk: %v", id, snapshot.holders.Load(), deleted)
	}
}

func succeed(context.Context) error   { return nil }
func stall(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }

func TestAFailedSaveThatWasWaitedForLeavesNothing(t *testing.T) {
	f, broken := newFixture(), errors.New("broken")
	snapshot, pending := f.add("a", func(context.Context) error { return broken })
	if _, err := pending(t.Context(), true); !errors.Is(err, broken) || len(f.Records()) > 0 {
		t.Errorf("got %v, leaving %v", err, f.Records())
	}
	f.wantGone(t, "a", snapshot)
}

func TestNewerCheckpointsDisplaceOneThatIsBeingSaved(t *testing.T) {
	f := newFixture()
	oldest, pending := f.add("oldest", stall)
	for i := range Kept {
		f.add(fmt.Sprint(i), succeed)
	}
	if _, err := pending(t.Context(), true); fault.CodeOf(err) != fault.NotFound || len(f.Describe()) != Kept {
		t.Errorf("got %v, leaving %v", err, f.Describe())
	}
	f.Saves.Drain()
	f.Cleanups.Drain()
	f.wantGone(t, "oldest", oldest)
}

func TestOnlyWhatIsDurableLeavesRAMAndComesBack(t *testing.T) {
	f := newFixture()
	unsaved, _ := f.add("unsaved", stall)
	for _, id := range []string{"older", "newest"} {
		_, pending := f.add(id, succeed)
		if c, err := pending(t.Context(), true); err != nil || !c.Durable {
			t.Fatalf("got %+v, %v", c, err)
		}
	}
	wantInRAM := func(want ...string) {
		t.Helper()
		if got := f.InRAM(); !slices.EqualFunc(
			got,
			want,
			func(c types.Checkpoint, id string) bool { return c.ID == id },
		) {
			t.Errorf("in RAM: %+v, want %q", got, want)
		}
	}
	f.Evict(OlderDurable)
	wantInRAM("unsaved", "newest")
	f.Evict(AllDurable)
	wantInRAM("unsaved")

	loaded, _ := f.Open("older", newFake)
	if again, _ := f.Open("older", newFake); again != loaded || loaded.holders.Load() != 3 {
		t.Error("a loaded checkpoint was not kept for the next rewind")
	}
	unsaved.lost.Store(true)
	if _, err := f.Open("unsaved", newFake); fault.CodeOf(err) != fault.NotFound {
		t.Errorf("a lost checkpoint gave %v", err)
	}
	wantInRAM("older")
	f.Clear()
	f.wantGone(t, "unsaved", unsaved)
}

func TestAutomaticCheckpointsDisplaceOnlyEachOther(t *testing.T) {
	f, saved := newFixture(), func(context.Context) error { return nil }
	f.add("seed", saved)
	var last types.Checkpoint
	for i := range Kept + 1 {
		snapshot, _ := newFake()
		last, _ = f.Add(t.Context(), Record{ID: fmt.Sprint(i), Automatic: true}, snapshot, saved)(t.Context(), true)
	}
	f.Saves.Drain()
	f.Cleanups.Drain()
	if list := f.Describe(); len(list) != Kept+1 || list[0].ID != "seed" || list[1].ID != "1" || last.Displaced != "0" {
		t.Errorf("the last displaced %q, leaving %+v", last.Displaced, list)
	}
}
