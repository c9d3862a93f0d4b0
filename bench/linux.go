package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

const (
	suiteLinux = "linux"

	measureOutput = "first output"
	measureParent = "parent's next command"
	measureWarm   = "command"
)

// linuxRun measures sandboxes with the built-in image, through package sandbox.
type linuxRun struct {
	options
	ctx      context.Context
	results  *Results
	manager  *sandbox.Manager
	port     int // of the traffic server, on loopback
	serial   int // makes marks and names unique
	lastFork atomic.Pointer[sandbox.Timing]
}

func (l *linuxRun) record(name string) recorder { return recorder{l.results, suiteLinux, name} }

func (l *linuxRun) observe(t sandbox.Timing) {
	if t.Op == "fork" {
		l.lastFork.Store(&t)
	}
}

func (l *linuxRun) unique(prefix string) string {
	l.serial++
	return fmt.Sprint(prefix, l.serial)
}

// firstWrite is output that remembers when it began.
type firstWrite struct {
	strings.Builder
	at time.Time
}

func (w *firstWrite) Write(data []byte) (int, error) {
	if w.at.IsZero() {
		w.at = time.Now()
	}
	return w.Builder.Write(data)
}

func (l *linuxRun) exec(s *sandbox.Sandbox, args ...string) (*firstWrite, error) {
	var output firstWrite
	var stderr strings.Builder
	exit, err := s.Exec(l.ctx, sandbox.Command{Args: args, Stdout: &output, Stderr: &stderr})
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("%q exited with %d: %s", args, exit.Code, &stderr)
	}
	return &output, err
}

// A copy is right if it holds the mark that its parent had, whatever other copies have written.
const (
	markFile  = "/dev/shm/mark"
	checkMark = "[ ! -e " + markFile + " ] || read mark <" + markFile + "; echo $mark; echo spoilt >" + markFile
)

func (l *linuxRun) mark(s *sandbox.Sandbox) (string, error) {
	mark := l.unique("mark") + "\n"
	return mark, s.WriteFile(l.ctx, markFile, strings.NewReader(mark), 0)
}

// check is the command that every case times. It returns when its output began.
func (l *linuxRun) check(s *sandbox.Sandbox, mark string) (time.Time, error) {
	output, err := l.exec(s, "sh", "-c", checkMark)
	if err == nil && output.String() != mark {
		err = fmt.Errorf("%s holds %q, and should hold %q", s.Name(), output, mark)
	}
	return output.at, err
}

// workload runs a verb of the workload program, and returns the guest's own timing.
func (l *linuxRun) workload(s *sandbox.Sandbox, verb string, mebibytes int, where string) (time.Duration, error) {
	output, err := l.exec(s, "/bin/workload", verb, strconv.Itoa(mebibytes), where)
	if err != nil {
		return 0, err
	}
	return parseTook(output.String())
}

func parseTook(line string) (time.Duration, error) {
	return time.ParseDuration(strings.TrimSpace(strings.TrimPrefix(line, "took ")) + "s")
}

func (l *linuxRun) create(config sandbox.Config) (*sandbox.Sandbox, error) {
	s, err := l.manager.Create(l.ctx, l.unique("box"), config)
	if err != nil {
		return nil, err
	}
	program, err := os.Open(filepath.Join(l.tools, "workload"))
	if err != nil {
		return nil, err
	}
	defer program.Close()
	return s, s.WriteFile(l.ctx, "/bin/workload", program, 0o755)
}

// remove also waits for the machines to be gone, which would otherwise slow the next sample.
func (l *linuxRun) remove(sandboxes ...*sandbox.Sandbox) (err error) {
	for _, s := range sandboxes {
		err = errors.Join(err, s.Remove(l.ctx))
	}
	return errors.Join(err, awaitIdle())
}

// fork takes one sample, unless r has no results, and returns the children, checked.
func (l *linuxRun) fork(r recorder, parent *sandbox.Sandbox, count int) ([]*sandbox.Sandbox, error) {
	mark, err := l.mark(parent)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	forked, err := parent.Fork(l.ctx, sandbox.ForkOptions{Count: count, Prefix: l.unique("fork") + "-"})
	if err != nil {
		return nil, err
	}
	children, outputs := make([]*sandbox.Sandbox, count), make([]time.Time, count)
	var group errgroup.Group
	group.SetLimit(2 * runtime.NumCPU()) // a hundred busy guests leave the lab's one CPU no time for their commands
	for i, child := range forked.Sandboxes {
		children[i] = child.Sandbox
		group.Go(func() (err error) {
			outputs[i], err = l.check(child.Sandbox, mark)
			return err
		})
	}
	if err := group.Wait(); err != nil || r.results == nil {
		return children, err
	}
	r.add(measurePause, "ms", forked.PauseMS)
	r.add(measureRuns, "ms", forked.DurationMS)
	r.time(measureOutput, slices.MaxFunc(outputs, time.Time.Compare).Sub(start))
	for _, phase := range cmp.Or(l.lastFork.Load(), new(sandbox.Timing)).Phases {
		r.time("phase: "+phase.Name, phase.Duration)
	}
	start = time.Now()
	at, err := l.check(parent, mark)
	r.time(measureParent, at.Sub(start))
	return children, err
}

// forks samples a case. Between samples, and with the children still alive, the parent works.
func (l *linuxRun) forks(name string, parent *sandbox.Sandbox, count int, work func() error) error {
	if !l.wants(suiteLinux, name) {
		return nil
	}
	for n := range 1 + max(l.samples/count, 1) {
		r := l.record(name)
		if n == 0 && work == nil {
			continue
		} else if n == 0 {
			r = recorder{} // the parent has yet to work
		}
		children, err := l.fork(r, parent, count)
		if err == nil && work != nil {
			err = work()
		}
		if err = errors.Join(err, l.remove(children...)); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// A sampler takes one sample of a case.
type sampler struct {
	name   string
	sample func(recorder) error
}

// alternate interleaves the wanted cases, so that a host whose speed drifts favours none.
func (l *linuxRun) alternate(cases ...sampler) error {
	cases = slices.DeleteFunc(cases, func(c sampler) bool { return !l.wants(suiteLinux, c.name) })
	for range max(l.samples, minAlternating) {
		for _, c := range cases {
			if err := c.sample(l.record(c.name)); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	return nil
}

// timeToOutput samples an operation that leads to a sandbox with a known mark. That is removed, unless it is keep.
func (l *linuxRun) timeToOutput(measure string, prepare func() (mark string, err error),
	operate func() (*sandbox.Sandbox, error), keep *sandbox.Sandbox) func(recorder) error {
	return func(r recorder) error {
		mark, err := prepare()
		if err = errors.Join(err, awaitIdle()); err != nil {
			return err
		}
		start := time.Now()
		s, err := operate()
		if err != nil {
			return err
		}
		at, err := l.check(s, mark)
		if err != nil {
			return err
		}
		r.time(measure, at.Sub(start))
		if s == keep {
			return awaitIdle()
		}
		return l.remove(s)
	}
}
