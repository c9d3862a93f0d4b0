package worker

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
)

// A share is the work of one pod. Only run's goroutine touches its progress.
type share struct {
	Config
	repository *exchange.Repository
	plan       *exchange.Plan
	progress   *exchange.Progress
	runner     delegate.Runner
}

// A trial is a variant that has run, and is not yet in the progress.
type trial struct {
	exchange.Result
	branch delegate.Branch
	spool  *spool
	err    error
}

func (s *share) decided() bool {
	return s.plan.Options.FirstSuccess && s.progress.Best != nil && s.progress.Best.Passed
}

// takeOver reads what earlier pods have done of the share, and returns the variants that are left to run.
func (s *share) takeOver(ctx context.Context) (todo []int, err error) {
	if s.progress, err = s.repository.Progress(ctx, s.plan.Prefix, s.Share, ""); err != nil {
		return nil, err
	} else if s.progress == nil {
		s.progress = &exchange.Progress{Prefix: s.plan.Prefix, Runs: map[int]int{}}
	}
	done := func(index int) bool { return s.decided() || slices.Contains(s.progress.Finished, index) }
	return slices.DeleteFunc(s.plan.Share(s.Share), done), nil
}

// run keeps a limited number of branches going. One commit records those that have ended and those that take their
// places, so no branch starts unrecorded, and none that has ended holds its memory for longer.
func (s *share) run(ctx context.Context, todo []int) error {
	var trials sync.WaitGroup
	defer trials.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended, running := make(chan *trial, len(todo)), 0
	for {
		var starting []int
		if !s.decided() {
			count := min(s.plan.Options.MaxConcurrency-running, len(todo))
			starting, todo = todo[:count], todo[count:]
		}
		for _, index := range starting {
			s.progress.Runs[index]++
		}
		s.progress.Node = s.Node
		if err := persist(ctx, func() error { return s.repository.Commit(ctx, s.Share, s.progress) }); err != nil {
			return err
		}
		for _, index := range starting {
			trials.Go(func() { ended <- s.try(ctx, index) })
		}
		if running += len(starting); running == 0 || s.decided() {
			return nil
		}
		batch := []*trial{<-ended}
		for len(ended) > 0 {
			batch = append(batch, <-ended)
		}
		running -= len(batch)
		if err := s.record(ctx, batch); err != nil {
			return err
		}
	}
}

func (s *share) try(ctx context.Context, index int) *trial {
	t := &trial{spool: &spool{dir: s.Home, whole: s.plan.WholeLogs}}
	variant, options := s.plan.Variants[index-1], s.plan.Options
	options.Env, options.Timeout, options.Log = s.Private.Env, s.plan.Timeout, t.spool.open
	candidate := types.Candidate{Label: variant.Label, Command: variant.Command}
	t.Report, t.branch, t.err = s.runner.Try(ctx, variant.Name, candidate, options)
	t.Outcome.Index, t.Outcome.Variant, t.Logs = index, "", t.spool.logs()
	return t
}

// record uploads a batch, and enters it in the progress. A branch that may be wanted goes up before its outcome does,
// so that the end of this pod cannot leave a winner that nobody has.
func (s *share) record(ctx context.Context, batch []*trial) error {
	p, formerBest := s.progress, s.progress.Best
	for _, t := range batch {
		if t.err != nil {
			return t.err
		}
		defer t.spool.close()
		defer t.branch.Remove()
		standing := t.Standing(&s.plan.Options)
		if standing.CanWin && (p.Best == nil || delegate.Compare(standing, *p.Best) < 0) {
			p.Best = &standing
		}
	}
	var results []exchange.Result
	for _, t := range batch {
		o := &t.Outcome
		o.Node, o.Runs = s.Node, p.Runs[o.Index]
		best := p.Best != nil && p.Best.Index == o.Index
		if slices.Contains(s.plan.Keep, o.Index) || s.plan.KeepBest && best {
			export := func(w io.Writer) error { return t.branch.Export(ctx, w) }
			switch stream, err := s.upload(ctx, exchange.BranchStream(o.Index), export); {
			case err == nil:
				p.Streams = append(p.Streams, stream)
			case fault.CodeOf(err) == fault.WrongState && !best: // a kept one that has crashed
				t.Warnings = append(t.Warnings, fmt.Sprintf("%s could not be sent home: %v", o.Name, err))
			default:
				return err
			}
		}
		results, p.Finished = append(results, t.Result), append(p.Finished, o.Index)
	}
	if formerBest != nil && p.Best != formerBest && !slices.Contains(s.plan.Keep, formerBest.Index) {
		beaten := exchange.BranchStream(formerBest.Index)
		p.Streams = slices.DeleteFunc(p.Streams, func(s exchange.Stream) bool { return s.Name == beaten })
	}
	write := func(w io.Writer) error { return exchange.WriteReports(w, results) }
	reports, err := s.upload(ctx, p.NextReports(), write)
	p.Streams = append(p.Streams, reports)
	return err
}

func (s *share) upload(ctx context.Context, name string, write func(io.Writer) error) (exchange.Stream, error) {
	var stream exchange.Stream
	err := persist(ctx, func() (err error) {
		stream, err = s.repository.Upload(ctx, name, write, nil)
		return err
	})
	return stream, err
}

// longestOutage is how long a pod holds on to its work, rather than fail and have that done again.
const longestOutage = 10 * time.Minute

// persist repeats a call while the registry is away or throttles it. The waits are random, since every pod is waiting.
func persist(ctx context.Context, call func() error) error {
	for start, wait := time.Now(), time.Second; ; wait = min(2*wait, time.Minute) {
		if err := call(); fault.CodeOf(err) != fault.Unavailable || time.Since(start) > longestOutage {
			return err
		}
		select {
		case <-time.After(rand.N(wait)):
		case <-ctx.Done():
			return fault.Cause(ctx)
		}
	}
}
