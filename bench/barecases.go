package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
)

// The suites of the bare guest.
const (
	suiteBare  = "bare"       // vmm, with memory in spaces
	suiteFile  = "bare-file"  // vmm, with the file strategy
	suiteLimit = "bare-limit" // the host kernel's part alone
)

// The measures that all forks have.
const (
	measurePause = "pause"
	measureMade  = "children made"
	measureRuns  = "child runs"
)

type bareCase struct {
	dirty    int64
	aged     bool // forked, and since then has written to each of its huge pages
	children int
	depth    int // each generation before the parent rewrote 64 MiB
	withFile bool
}

func (c bareCase) String() string {
	name := fmt.Sprintf("dirty=%dMiB/children=%d/depth=%d", c.dirty>>20, c.children, c.depth)
	if c.aged {
		name += "/aged"
	}
	return name
}

var bareCases = []bareCase{
	{dirty: 0, children: 1, depth: 1, withFile: true},
	{dirty: 256 << 20, children: 1, depth: 1, withFile: true},
	{dirty: 1 << 30, children: 1, depth: 1, withFile: true},
	{dirty: 4 << 30, children: 1, depth: 1},
	{dirty: 256 << 20, children: 1, depth: 1, aged: true},
	{dirty: 1 << 30, children: 1, depth: 1, aged: true, withFile: true},
	{dirty: 4 << 30, children: 1, depth: 1, aged: true},
	{dirty: 1 << 30, children: 3, depth: 1},
	{dirty: 1 << 30, children: 16, depth: 1},
	{dirty: 1 << 30, children: 100, depth: 1},
	{dirty: 1 << 30, children: 1, depth: 10},
	{dirty: 1 << 30, children: 1, depth: 50},
}

func runBare(ctx context.Context, o options, results *Results) error {
	kernel, err := bare.WriteKernel(o.dir)
	if err != nil {
		return err
	}
	for _, c := range bareCases {
		if !o.wants(suiteBare, c.String()) {
			continue
		}
		size := max(c.dirty, 1<<30) + bare.DataAddress
		boot := func(suite string) (bareGuest, error) {
			switch suite {
			case suiteLimit:
				return bootLimit(size)
			case suiteFile:
				return bootBare(ctx, kernel, size, cow.Files)
			}
			return bootBare(ctx, kernel, size, cow.Spaces)
		}
		err := c.run(results, max(o.samples/c.children, min(o.samples, minAlternating)), boot, suiteBare, suiteLimit)
		if err == nil && c.withFile && o.wants(suiteFile, c.String()) {
			err = c.run(results, 5, boot, suiteFile)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", c, err)
		}
	}
	for _, dirty := range idleSizes {
		if name := idleCase(dirty); o.wants(suiteBare, name) {
			r := recorder{results, suiteBare, name}
			if err := runIdle(ctx, r, kernel, dirty, max(o.samples, minAlternating)); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	return nil
}

// run alternates between the suites, so that the host's changing load hits all of them alike.
func (c bareCase) run(results *Results, samples int, boot func(string) (bareGuest, error), suites ...string) error {
	parents := make([]bareGuest, len(suites))
	// Ours is first, and is prepared last: left idle, it would not stay aged.
	for i, suite := range slices.Backward(suites) {
		parent, err := boot(suite)
		if err == nil {
			parent, err = c.prepare(parent)
		}
		if err != nil {
			return err
		}
		defer parent.Close()
		parents[i] = parent
	}
	for range samples {
		for i, parent := range parents {
			// A file fork writes what changed since the last one, so each needs fresh work.
			if suites[i] == suiteFile {
				if err := c.dirtyAgain(parent); err != nil {
					return err
				}
			}
			f, err := checkedFork(parent, c.children)
			f.close()
			if err != nil {
				return err
			}
			r := recorder{results, suites[i], c.String()}
			r.time(measurePause, f.pause)
			r.time(measureMade, f.made)
			r.time(measureRuns, f.ran)
			if err := parent.work(1, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c bareCase) dirtyAgain(g bareGuest) error {
	if c.aged {
		return g.work(uint64(c.dirty/hugePage), hugePage)
	}
	return g.work(uint64(max(c.dirty/page, 1)), page)
}

// prepare returns the parent to measure, which is g or a descendant that has replaced it.
func (c bareCase) prepare(g bareGuest) (_ bareGuest, err error) {
	defer func() {
		if err != nil {
			g.Close()
		}
	}()
	if err := g.work(uint64(max(c.dirty/page, 1)), page); err != nil {
		return nil, err
	}
	for range c.depth - 1 {
		f, err := checkedFork(g, 1)
		if err != nil {
			return nil, err
		}
		old := g
		g, err = f.children[0], f.children[0].work(64<<20/page, page)
		if old.Close(); err != nil {
			return nil, err
		}
	}
	if c.aged {
		f, err := checkedFork(g, 1)
		if err != nil {
			return nil, err
		}
		defer f.close() // only writes to memory that is still shared split its huge pages
		return g, c.dirtyAgain(g)
	}
	return g, nil
}
