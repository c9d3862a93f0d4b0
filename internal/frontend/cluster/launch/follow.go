package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
)

const (
	// A round asks the registry once for each share, and comes no oftener than either of these allows.
	pollInterval = 500 * time.Millisecond
	pollPerShare = 20 * time.Millisecond
)

var errEnough = fault.New(fault.Canceled, "the job was canceled")

// attend returns a context that ends once no more branches are wanted. If the daemon's job ends, it calls leave.
func (r *run) attend(ctx context.Context, leave context.CancelCauseFunc) context.Context {
	wanted, stop := context.WithCancelCause(ctx)
	wait := func(toEnd bool) error {
		for { // over hours, a connection can break any number of times
			err := r.patiently(ctx, func() error { return r.home.Attend(ctx, r.Job, toEnd) })
			if !r.Detached || fault.CodeOf(err) != fault.Unavailable || pause(ctx, time.Second) != nil {
				return err
			}
		}
	}
	go func() {
		err := wait(false)
		if err == nil {
			stop(errEnough)
			err = wait(true)
		}
		if err != nil && fault.CodeOf(err) != fault.WrongState { // else the next call on it says how it ended
			leave(err)
		}
		stop(err)
	}()
	return wanted
}

// patiently makes a call on the daemon. For a detached job, it waits out a restart and makes it again.
func (r *run) patiently(ctx context.Context, call func() error) error {
	for unexplained := false; ; {
		err := call()
		if !r.Detached || fault.CodeOf(err) != fault.Unavailable || unexplained {
			return err
		}
		unexplained = true // unless it is away; it may also be back already, which the next try shows
		for ; fault.CodeOf(only(r.daemon.Snapshots(ctx))) == fault.Unavailable; unexplained = false {
			if err := pause(ctx, time.Second); err != nil {
				return err
			}
		}
	}
}

func only[T any](_ T, err error) error { return err }

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return fault.Cause(ctx)
	}
}

// follow returns the daemon's job once it has ended. A failure before any outcome is an error too.
func (r *run) follow(ctx, wanted context.Context) (types.Job, error) {
	leased, release := context.WithCancel(ctx)
	defer release()
	go r.renew(leased)
	c := newCollector(r)
	failure := r.watch(ctx, wanted, c)
	if release(); ctx.Err() != nil {
		return types.Job{}, r.abandon(ctx, fault.Cause(ctx))
	}
	if err := r.cluster.Delete(ctx, r.name()); err != nil {
		c.warn("Job %s is left to end by itself, within %s: %v", r.name(), r.Options.TTL, err)
	}
	if wanted.Err() != nil { // the pods may have committed more
		failure = c.collect(ctx)
	}
	job, err := r.conclude(ctx, c, failure)
	if err != nil {
		return job, r.abandon(ctx, err)
	}
	if r.clean(ctx); len(c.finished) == 0 {
		return job, failure
	}
	return job, nil
}

// renew keeps the Job's deadline a TTL ahead.
func (r *run) renew(ctx context.Context) {
	const triesPerTTL = 5
	for pause(ctx, min(r.Options.TTL/triesPerTTL, time.Minute)) == nil {
		_ = r.cluster.Extend(ctx, r.name(), time.Since(r.Created)+r.Options.TTL) // watch reports an outage
	}
}

// watch returns nil once every branch has an outcome, or no more are wanted.
func (r *run) watch(ctx, wanted context.Context, c *collector) error {
	var stuck, unreachable patience
	told, wasStuck := map[string]bool{}, false
	for {
		// The Job is asked first: if it has ended, the progress that is read next is final.
		status, unseen := r.cluster.Status(ctx, r.name())
		err := c.collect(ctx)
		switch {
		case c.complete() || wanted.Err() != nil:
			return nil //nolint:nilerr // the end of wanted is no failure
		case err != nil && fault.CodeOf(err) != fault.Unavailable && fault.CodeOf(err) != fault.Timeout:
			return err
		case unreachable.lasts(err != nil || unseen != nil, r.Options.TTL):
			return cmp.Or(err, unseen)
		case status.Ended != "" && err == nil:
			return fault.New(fault.Unavailable, "%s", status.Ended)
		case stuck.lasts(status.Stuck != "" && !status.Working, r.Options.ScheduleTimeout):
			return fault.New(fault.Unavailable, "%s", status.Stuck)
		}
		if err = cmp.Or(err, unseen); err != nil {
			status.Failed = append(status.Failed, err.Error())
		}
		if status.Stuck != "" && !wasStuck { // its wording changes at each of the cluster's tries
			status.Failed = append(status.Failed, status.Stuck)
		}
		wasStuck = status.Stuck != ""
		for _, trouble := range status.Failed {
			if !told[trouble] {
				told[trouble] = true
				r.notice(trouble)
			}
		}
		r.tally(c.String())
		_ = pause(wanted, max(pollInterval, time.Duration(r.Plan.Shares)*pollPerShare)) // the next round sees its end
	}
}

// patience tells how long something has been wrong.
type patience struct{ since time.Time }

func (p *patience) lasts(wrong bool, limit time.Duration) bool {
	if !wrong {
		p.since = time.Time{}
	} else if p.since.IsZero() {
		p.since = time.Now()
	}
	return wrong && time.Since(p.since) >= limit
}

// conclude brings home the branches that stay, and ends the daemon's job.
func (r *run) conclude(ctx context.Context, c *collector, failure error) (job types.Job, _ error) {
	var indexes []int
	ending := delegate.Ending{Warnings: c.warnings}
	if failure != nil {
		ending.Failure = failure.Error()
	}
	err := r.patiently(ctx, func() (err error) {
		indexes, err = r.home.Settle(ctx, r.Job, delegate.Ending{Failure: ending.Failure})
		return err
	})
	if err != nil {
		return job, err
	}
	for _, index := range indexes {
		stream, sent := c.branches[index]
		name := r.Plan.Variants[index-1].Name
		err := errors.New("its pod did not send it")
		if sent {
			err = r.deliver(ctx, index, name, stream)
		}
		if ctx.Err() != nil {
			return job, fault.Cause(ctx)
		} else if err != nil {
			ending.Failure = cmp.Or(ending.Failure, fmt.Sprintf("%s could not be brought home: %v", name, err))
		}
	}
	err = r.patiently(ctx, func() (err error) {
		job, err = r.home.Conclude(ctx, r.Job, ending)
		return err
	})
	return job, err
}

func (r *run) deliver(ctx context.Context, index int, name string, stream exchange.Stream) error {
	var away patience
	file, err := r.repository.Fetch(ctx, stream, r.bar(name, "downloading"))
	for fault.CodeOf(err) == fault.Unavailable && !away.lasts(true, r.Options.TTL) && pause(ctx, time.Second) == nil {
		file, err = r.repository.Fetch(ctx, stream, r.bar(name, "downloading"))
	}
	if err != nil {
		return err
	}
	defer file.Close()
	return r.patiently(ctx, func() error {
		return r.home.Deliver(ctx, r.Job, index, io.NewSectionReader(file, 0, stream.Size()))
	})
}
