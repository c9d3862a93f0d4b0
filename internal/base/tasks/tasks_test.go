package tasks

import (
	"sync/atomic"
	"testing"
)

func TestDrainWaitsForWorkThatWorkAdds(t *testing.T) {
	var g Group
	var done atomic.Int32
	var chain func()
	chain = func() {
		if done.Add(1) < 1000 {
			g.Go(chain)
		}
	}
	g.Go(chain)
	if g.Drain(); done.Load() != 1000 || g.Wait() {
		t.Errorf("Drain returned after %d", done.Load())
	}
}
