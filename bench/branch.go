package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

// What a branch pays after the fork, and what comes back to the host.
const (
	caseNewProcess = "branch/new-process-64MiB"
	caseRewrite    = "branch/rewrite-16MiB"
	caseFreed      = "freed=500MiB"
	caseRounds     = "rounds"

	measureSteady       = "steady state"
	measureBranch       = "in the branch"
	measureForked       = "in its parent"
	measureBranchMemory = "branch's own memory"
	measureReturned     = "returned"
	measureFirst        = "round 1"
	measureLate         = "rounds 18 to 20"
)

type timedWork func(*sandbox.Sandbox) (time.Duration, error)

// timed times a whole command, since starting it is part of the tax.
func (l *linuxRun) timed(script string) timedWork {
	return func(s *sandbox.Sandbox) (time.Duration, error) {
		start := time.Now()
		_, err := l.exec(s, "sh", "-c", script)
		return time.Since(start), err
	}
}

// branchTax samples some work in the steady state, and at once afterwards on both sides of a fork. That is the worst
// time, since the guest has yet to report what the work freed.
func (l *linuxRun) branchTax(name string, s *sandbox.Sandbox, samples int, work timedWork) error {
	if !l.wants(suiteLinux, name) {
		return nil
	}
	r := l.record(name)
	sample := func(measure string, s *sandbox.Sandbox) error {
		took, err := work(s)
		r.time(measure, took)
		return err
	}
	if _, err := work(s); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for range samples {
		if err := errors.Join(awaitIdle(), sample(measureSteady, s)); err != nil {
			return err
		}
		children, err := l.fork(recorder{}, s, 1)
		if err != nil {
			return err
		}
		err = sample(measureBranch, children[0])
		own, ownErr := l.ownMemory(children[0])
		r.add(measureBranchMemory, "MiB", own)
		if err := errors.Join(err, ownErr, sample(measureForked, s), l.remove(children...)); err != nil {
			return err
		}
	}
	return nil
}

func (l *linuxRun) branches(s *sandbox.Sandbox) error {
	rewrite := func(s *sandbox.Sandbox) (time.Duration, error) { return l.workload(s, "fill", 16, "") }
	return errors.Join(
		l.branchTax(caseNewProcess, s, l.samples, l.timed("exec workload allocate 64")),
		l.branchTax(caseRewrite, s, l.samples, rewrite),
	)
}

// ownMemory is what removing a sandbox would free, in MiB.
func (l *linuxRun) ownMemory(s *sandbox.Sandbox) (float64, error) {
	details, err := s.Inspect(l.ctx)
	return float64(details.Usage.Private) / (1 << 20), err
}

// freed measures how much of what a guest frees is back with the host when no more comes, or after a minute.
func (l *linuxRun) freed(s *sandbox.Sandbox) error {
	if !l.wants(suiteLinux, caseFreed) {
		return nil
	}
	const mebibytes, silence = 500, 5 * time.Second // Linux reports every two
	_, fillErr := l.workload(s, "fill", mebibytes, "")
	full, fullErr := l.ownMemory(s)
	_, err := l.exec(s, "rm", "/ram/data")
	if err = errors.Join(fillErr, fullErr, err); err != nil {
		return err
	}
	start, last, left := time.Now(), time.Now(), full
	for time.Since(start) < time.Minute && time.Since(last) < silence {
		time.Sleep(silence / 10)
		own, err := l.ownMemory(s)
		if err != nil {
			return err
		}
		if own < left-1 {
			last = time.Now()
		}
		left = own
	}
	r := l.record(caseFreed)
	r.add(measureReturned, "%", 100*(full-left)/mebibytes)
	r.time("until the last of it", last.Sub(start))
	start = time.Now()
	_, err = s.Checkpoint(l.ctx, sandbox.CheckpointOptions{Wait: true})
	r.time("then a durable checkpoint", time.Since(start))
	return err
}

// rounds explores and promotes with no rest between, so each round meets the checkpoints of those before.
func (l *linuxRun) rounds(s *sandbox.Sandbox) error {
	if !l.wants(suiteLinux, caseRounds) {
		return nil
	}
	r := l.record(caseRounds)
	for round := 1; round <= 20; round++ {
		write := fmt.Sprintf(
			"[ $(ls | wc -l) = %d ] && dd if=/dev/urandom of=%d bs=1M count=8 conv=fsync",
			round-1,
			round,
		)
		candidates := []sandbox.Candidate{{Command: write}, {Command: "false"}}
		result, err := s.Explore(l.ctx, candidates, sandbox.ExploreOptions{Promote: true})
		if err != nil {
			return err
		}
		if !result.Promoted {
			return fmt.Errorf("round %d has no winner:\n%s", round, result.Table())
		}
		took := result.Best().DurationMS
		if round == 1 {
			r.add(measureFirst, "ms", took)
		} else if round >= 18 {
			r.add(measureLate, "ms", took)
		} else {
			r.add("rounds 2 to 17", "ms", took)
		}
	}
	return nil
}
