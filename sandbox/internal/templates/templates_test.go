package templates

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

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

func use(t *testing.T, c *Cache[int, *fake], key int) *fake {
	t.Helper()
	f, err := c.Get(t.Context(), key, newFake)
	if err != nil {
		t.Fatal(err)
	}
	f.Release()
	c.builds.Drain()
	return f
}

func TestABuildOutlivesTheCallerThatBeganIt(t *testing.T) {
	c, proceed := New[int, *fake](new(tasks.Group)), make(chan struct{})
	built, _ := newFake()
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, build := range []func() (*fake, error){func() (*fake, error) { <-proceed; return built, nil }, newFake} {
		if _, err := c.Get(canceled, 1, build); fault.CodeOf(err) != fault.Canceled {
			t.Errorf("got %v", err)
		}
	}
	close(proceed)
	if use(t, c, 1) != built || built.holders.Load() != 1 {
		t.Error("the first build was not the one that was kept")
	}
}

func TestFailedAndLostTemplatesAreBuiltAgain(t *testing.T) {
	c, broken := New[int, *fake](new(tasks.Group)), errors.New("broken")
	if _, err := c.Get(t.Context(), 1, func() (*fake, error) { return nil, broken }); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	first := use(t, c, 1)
	first.lost.Store(true)
	if use(t, c, 1) == first || first.holders.Load() != 0 {
		t.Error("a lost template was kept")
	}
}

func TestTheLeastRecentlyUsedGoes(t *testing.T) {
	c := New[int, *fake](new(tasks.Group))
	var all []*fake
	for key := range limit + 1 {
		all = append(all, use(t, c, key))
		use(t, c, 0)
	}
	c.Drop(func(key int) bool { return key == 5 })
	for key, f := range all {
		if gone := f.holders.Load() == 0; gone != (key == 1 || key == 5) {
			t.Errorf("template %d has %d holders", key, f.holders.Load())
		}
	}
}
