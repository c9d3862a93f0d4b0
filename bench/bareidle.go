package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
)

const measureFresh = "child of a fresh parent runs"

var idleSizes = []int64{1 << 30, 4 << 30}

func idleCase(dirty int64) string { return fmt.Sprintf("dirty=%dMiB/aged-then-idle", dirty>>20) }

// runIdle forks a parent that was aged and then left alone, in turn with a fresh one.
func runIdle(ctx context.Context, r recorder, kernel string, dirty int64, samples int) error {
	var parents []bareGuest
	for _, aged := range []bool{false, true} {
		parent, err := bootBare(ctx, kernel, dirty+bare.DataAddress, cow.Spaces)
		if err == nil {
			parent, err = bareCase{dirty: dirty, aged: aged, depth: 1}.prepare(parent)
		}
		if err != nil {
			return err
		}
		defer parent.Close()
		parents = append(parents, parent)
	}
	sample := func(measure string, parent bareGuest) error {
		f, err := checkedFork(parent, 1)
		f.close()
		r.time(measure, f.ran)
		return err
	}
	if err := errors.Join(sample("child runs, before the rest", parents[1]), awaitAgeing(r)); err != nil {
		return err
	}
	for range samples {
		if err := errors.Join(sample(measureFresh, parents[0]), sample(measureRuns, parents[1])); err != nil {
			return err
		}
	}
	return nil
}

// awaitAgeing returns once this process and its helpers have stopped using the CPU, and records how much they used.
func awaitAgeing(r recorder) error {
	const window, quiet = 3 * time.Second, 200 // a part in so many of a core
	first, err := measureCPUTime()
	for last := first; err == nil; {
		time.Sleep(window)
		var now footprint
		if now, err = measureCPUTime(); err == nil && now.cpu-last.cpu < window/quiet {
			r.time("rest", last.at.Sub(first.at))
			r.time("CPU time during the rest", last.cpu-first.cpu)
			return nil
		}
		last = now
	}
	return err
}
