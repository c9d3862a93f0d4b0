package launch

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
)

// A collector hands the daemon what is new in each share's progress. The first outcome of a variant is its only one,
// even if two pods both think that a share is theirs.
type collector struct {
	*run
	seen []string // the digest of each share's progress, once all of it has been handed over
	left []int    // how many of each share's variants have no outcome
	read sync.Map // reports, by the digest of their first part

	mu       sync.Mutex   // held while a share changes these
	started  map[int]int  // the runs of each variant
	finished map[int]bool // whether each that has an outcome was ok
	branches map[int]exchange.Stream
	decided  bool
	warnings []string
}

func newCollector(r *run) *collector {
	c := &collector{
		run: r, seen: make([]string, r.Plan.Shares),
		started: map[int]int{}, finished: map[int]bool{}, branches: map[int]exchange.Stream{},
	}
	for share := range r.Plan.Shares {
		c.left = append(c.left, len(r.Plan.Share(share)))
	}
	return c
}

func (c *collector) warn(format string, args ...any) {
	c.warnings = append(c.warnings, fmt.Sprintf(format, args...))
}

// complete does not wait for the daemon to say that one success is enough, since the Job may have ended by then.
func (c *collector) complete() bool { return c.decided || len(c.finished) == len(c.Plan.Variants) }

func (c *collector) String() string {
	ok := 0
	for _, passed := range c.finished {
		if passed {
			ok++
		}
	}
	return fmt.Sprintf("%d waiting, %d running, %d ok, %d not", len(c.Plan.Variants)-len(c.started),
		len(c.started)-len(c.finished), ok, len(c.finished)-ok)
}

// collect downloads several things at once, since a round is mostly waiting for the registry.
func (c *collector) collect(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(exchange.Requests)
	for share := range c.Plan.Shares {
		group.Go(func() error { return c.collectShare(ctx, share) })
	}
	return group.Wait()
}

func (c *collector) collectShare(ctx context.Context, share int) error {
	if c.left[share] == 0 {
		return nil
	}
	progress, err := c.repository.Progress(ctx, c.Plan.Prefix, share, c.seen[share])
	if progress == nil || err != nil {
		return err
	}
	if err := c.showStarted(ctx, share, progress); err != nil {
		return err
	}
	for _, reports := range progress.Reports() {
		if err := c.takeReports(ctx, share, progress, reports); err != nil {
			return err
		}
	}
	c.seen[share] = progress.Digest
	return nil
}

func (c *collector) showStarted(ctx context.Context, share int, progress *exchange.Progress) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	started := delegate.Started{Node: progress.Node}
	for _, index := range c.Plan.Share(share) {
		if runs := progress.Runs[index]; runs > c.started[index] {
			c.started[index], started.Indexes = runs, append(started.Indexes, index)
		}
	}
	if started.Indexes == nil {
		return nil
	}
	return c.patiently(ctx, func() error { return c.home.Started(ctx, c.Job, started) })
}

func (c *collector) takeReports(ctx context.Context, share int, progress *exchange.Progress, s exchange.Stream) error {
	if _, done := c.read.Load(s.Parts[0].Digest); done {
		return nil
	}
	file, err := c.repository.Fetch(ctx, s, nil)
	if err != nil {
		return err
	}
	defer file.Close()
	results, err := exchange.ReadReports(file, s.Size())
	if err != nil {
		return err
	}
	for _, result := range results {
		if !slices.Contains(c.Plan.Share(share), result.Outcome.Index) {
			return fault.New(fault.Corrupt, "share %d reports variant %d, which is not its own",
				share, result.Outcome.Index)
		}
		if err := c.take(ctx, share, progress, result); err != nil {
			return err
		}
	}
	c.read.Store(s.Parts[0].Digest, true)
	return nil
}

func (c *collector) take(ctx context.Context, share int, progress *exchange.Progress, result exchange.Result) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	index := result.Outcome.Index
	if _, has := c.finished[index]; has {
		return nil
	}
	result.Outcome.Runs = max(result.Outcome.Runs, c.started[index])
	// A report that is cut short may have been taken all the same, so its branch is noted first.
	if stream, sent := progress.Branch(index); sent {
		c.branches[index] = stream
	}
	report := func() error { return c.home.Report(ctx, c.Job, result.Report, result.Logs) }
	if err := c.patiently(ctx, report); err != nil {
		return err
	}
	c.finished[index] = result.Outcome.OK
	c.decided = c.decided || c.Plan.Options.FirstSuccess && result.Standing(&c.Plan.Options).Passed
	c.left[share]--
	if c.log != nil {
		for i, stream := range delegate.Streams {
			log := local.OpenLog(c.log, c.Plan.Variants[index-1].Name, stream)
			log.Close(result.Logs[i](log), c.warn)
		}
	}
	return nil
}
