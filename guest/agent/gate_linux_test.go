package agent

import (
	"errors"
	"testing"
	"testing/synctest"
)

func testGate() (g *gate, frozen *bool) {
	frozen = new(bool)
	return gateWith(func(f bool) error { *frozen = f; return nil }), frozen
}

func nothing() error { return nil }

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestInheritedControlRequestsAreDropped(t *testing.T) {
	g, frozen := testGate()
	check(t, g.hold(1), g.wake(2, 7, func() error {
		if !*frozen {
			t.Error("workloads ran before the reseed")
		}
		return nil
	}))
	if err := g.hold(1); !errors.Is(err, errInherited) || *frozen {
		t.Errorf("the parent's hold gave %v; frozen is %v", err, *frozen)
	}
	if check(t, g.hold(2)); !errors.Is(g.release(1), errInherited) || !errors.Is(g.wake(1, 8, nothing), errInherited) ||
		!*frozen {
		t.Error("the parent's connection thawed the copy")
	}
}

func TestSpawnWaitsOutAHold(t *testing.T) {
	for name, c := range map[string]struct {
		session uint64
		end     func(*gate) error
		runs    bool
	}{
		"a command, in the parent": {5, func(g *gate) error { return g.release(1) }, true},
		"a command, in the copy":   {5, func(g *gate) error { return g.wake(2, 6, nothing) }, false},
		"a container, in the copy": {0, func(g *gate) error { return g.wake(2, 6, nothing) }, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			g, frozen := testGate()
			check(t, g.wake(1, 5, nothing), g.hold(1))
			ran, result := false, make(chan error)
			go func() { result <- g.whileRunning(c.session, func() error { ran = !*frozen; return nil }) }()
			synctest.Wait()
			check(t, c.end(g))
			if err := <-result; ran != c.runs || (err == nil) != c.runs {
				t.Errorf("%s: ran is %v, with %v", name, ran, err)
			}
		})
	}
}

func TestRequestsWaitForTheirWake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, _ := testGate()
		check(t, g.wake(1, 5, nothing))
		admitted := make(chan error, 1)
		go func() { admitted <- g.admit(6) }()
		if synctest.Wait(); len(admitted) > 0 {
			t.Fatal("a request overtook its wake")
		}
		check(t, g.wake(2, 6, nothing), <-admitted)
		if g.admit(5) == nil || g.admit(99) == nil {
			t.Error("a request of another session was admitted")
		}
	})
}
