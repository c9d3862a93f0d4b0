package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// The cases that targets and plots refer to.
const (
	caseWarm    = "warm"
	caseCreate  = "create"
	caseRewind  = "rewind"
	caseIdle    = "fork/dirty=0MiB"
	caseDirty   = "fork/dirty=1024MiB"
	caseAged    = caseDirty + "/aged"
	caseDeep    = "fork/depth=50"
	caseOld     = "fork/500th"
	caseCrowd   = "idle-children=100"
	caseIO      = "io"
	caseDeepIO  = "io/depth=50"
	ioMebibytes = 64
)

func runLinux(ctx context.Context, o options, results *Results) (err error) {
	home := filepath.Join(o.dir, "home")
	l := &linuxRun{options: o, ctx: ctx, results: results}
	images := filepath.Join(o.tools, "../images")
	devImage := "oci:" + filepath.Join(images, "dev")
	if err := testimage.SeedFrom(filepath.Join(images, "store"), filepath.Join(home, "images")); err != nil {
		return err
	}
	if l.manager, err = sandbox.Open(sandbox.Options{Home: home, Observer: l.observe}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.manager.Close()) }()
	server, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	defer server.Close()
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			serveTraffic(conn)
		}
	}()
	l.port = server.Addr().(*net.TCPAddr).Port

	usual := sandbox.Config{Egress: "deny", HostPorts: []int{l.port}}
	withDocker := sandbox.Config{Image: "oci:" + filepath.Join(images, "docker"), Docker: true, Egress: "deny"}
	forks := func(name string) func(*sandbox.Sandbox) error {
		return func(s *sandbox.Sandbox) error { return l.forks(name, s, 1, nil) }
	}
	huge := func(s *sandbox.Sandbox) error { return l.withDirty(s, 4096) }
	for _, group := range []struct {
		config sandbox.Config
		cases  []string
		run    func(*sandbox.Sandbox) error
	}{
		{usual, []string{caseWarm, caseIdle, caseCreate, caseRewind}, l.firstOutputs},
		{usual, []string{"explore", "checkpoint", "restore"}, l.wholeCalls},
		{usual, []string{"fork/dirty=256MiB", caseDirty, caseAged}, l.dirty},
		{usual, []string{caseNewProcess, caseRewrite}, l.branches},
		{sandbox.Config{Image: devImage}, []string{casePytest, caseNode, caseRedis}, l.programs},
		{withDocker, []string{caseStack}, l.stack},
		{usual, []string{caseFreed}, l.freed},
		{usual, []string{caseRounds}, l.rounds},
		{usual, []string{caseCommands}, l.commands},
		{usual, []string{caseIO, "fork/depth=10", caseDeep, caseDeepIO}, l.deep},
		{usual, []string{wideCase(1), wideCase(3), wideCase(16), wideCase(100), caseCrowd}, l.crowds},
		{usual, []string{caseOld}, l.old},
		{sandbox.Config{CPUs: 1}, []string{"fork/cpus=1"}, forks("fork/cpus=1")},
		{sandbox.Config{CPUs: 4}, []string{"fork/cpus=4"}, forks("fork/cpus=4")},
		{sandbox.Config{Memory: 5 << 30}, []string{"fork/dirty=4096MiB"}, huge},
	} {
		if !o.matchesAny(suiteLinux, group.cases...) {
			continue
		}
		s, groupErr := l.create(group.config)
		if groupErr == nil {
			groupErr = errors.Join(awaitIdle(), group.run(s))
		}
		// One group's failure need not cost the others' figures.
		if err = errors.Join(err, groupErr, l.removeAll()); ctx.Err() != nil {
			break
		}
	}
	return err
}

// removeAll works after an interrupt too, as Close would save what is left.
func (l *linuxRun) removeAll() (err error) {
	for _, info := range l.manager.List() {
		s, getErr := l.manager.Get(info.Name)
		if getErr == nil {
			getErr = s.Remove(context.WithoutCancel(l.ctx))
		}
		err = errors.Join(err, getErr)
	}
	return errors.Join(err, awaitIdle())
}

func runSteps(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// storedMark marks a sandbox and stores it on the first call, and returns that mark on every call.
func (l *linuxRun) storedMark(s *sandbox.Sandbox, store func() error) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		mark, err := l.mark(s)
		return mark, errors.Join(err, store())
	})
}

// firstOutputs gives each case a sandbox of its own, so that the warm one is never forked.
func (l *linuxRun) firstOutputs(parent *sandbox.Sandbox) error {
	warm, warmErr := l.create(sandbox.Config{})
	rewound, err := l.create(sandbox.Config{})
	if err = errors.Join(warmErr, err); err != nil {
		return err
	}
	marked := func() (string, error) { return l.mark(warm) }
	unmarked := func() (string, error) { return "\n", nil }
	reuse := func() (*sandbox.Sandbox, error) { return warm, nil }
	checkpointed := l.storedMark(rewound, func() error {
		_, err := rewound.Checkpoint(l.ctx, sandbox.CheckpointOptions{Wait: true})
		return err
	})
	return l.alternate(
		sampler{caseWarm, l.timeToOutput(measureWarm, marked, reuse, warm)},
		sampler{caseIdle, func(r recorder) error {
			children, err := l.fork(r, parent, 1)
			return errors.Join(err, l.remove(children...))
		}},
		sampler{caseCreate, l.timeToOutput(measureOutput, unmarked, func() (*sandbox.Sandbox, error) {
			return l.manager.Create(l.ctx, l.unique("new"), sandbox.Config{})
		}, nil)},
		sampler{caseRewind, l.timeToOutput(measureOutput, checkpointed, func() (*sandbox.Sandbox, error) {
			_, err := rewound.Rewind(l.ctx, "")
			return rewound, err
		}, rewound)},
	)
}

func (l *linuxRun) wholeCalls(s *sandbox.Sandbox) error {
	snapshotted := l.storedMark(s, func() error {
		_, err := s.Snapshot(l.ctx, "stored")
		return err
	})
	restore := l.timeToOutput(measureOutput, snapshotted, func() (*sandbox.Sandbox, error) {
		return l.manager.Restore(l.ctx, "stored", l.unique("restored"), sandbox.RestoreOptions{})
	}, nil)
	checkpoint := func() error {
		_, err := s.Checkpoint(l.ctx, sandbox.CheckpointOptions{})
		return err
	}
	return runSteps(
		func() error { return l.timeCall("explore", func() error { return l.explore(s) }) },
		func() error { return l.timeCall("checkpoint", checkpoint) },
		func() error { return l.alternate(sampler{"restore", restore}) },
	)
}

func (l *linuxRun) timeCall(name string, call func() error) error {
	if !l.wants(suiteLinux, name) {
		return nil
	}
	for range l.samples {
		start := time.Now()
		if err := call(); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		l.record(name).time("whole call", time.Since(start))
		if err := awaitIdle(); err != nil {
			return err
		}
	}
	return nil
}

func (l *linuxRun) explore(s *sandbox.Sandbox) error {
	candidates := []sandbox.Candidate{{Command: "false"}, {Command: "true"}, {Command: "exit 2"}}
	result, err := s.Explore(l.ctx, candidates, sandbox.ExploreOptions{})
	if err != nil {
		return err
	}
	if best := result.Best(); best == nil || best.Index != 2 {
		return fmt.Errorf("the second variant should win:\n%s", result.Table())
	}
	return result.Best().Sandbox.Remove(l.ctx)
}

func (l *linuxRun) withDirty(s *sandbox.Sandbox, mebibytes int) error {
	if _, err := l.workload(s, "fill", mebibytes, ""); err != nil {
		return err
	}
	return l.forks(fmt.Sprintf("fork/dirty=%dMiB", mebibytes), s, 1, nil)
}

func (l *linuxRun) dirty(s *sandbox.Sandbox) error {
	age := func() error {
		_, err := l.workload(s, "age", 1024, "")
		return err
	}
	return runSteps(
		func() error { return l.withDirty(s, 256) },
		func() error { return l.withDirty(s, 1024) },
		func() error { return l.forks(caseAged, s, 1, age) },
	)
}

// deep makes a chain whose every link has written to the disk, and is still alive.
func (l *linuxRun) deep(s *sandbox.Sandbox) error {
	if _, err := l.workload(s, "write", ioMebibytes, ioFile); err != nil {
		return err
	}
	err := l.throughput(caseIO, s, l.port)
	if err != nil || !l.matchesAny(suiteLinux, "fork/depth=10", caseDeep, caseDeepIO) {
		return err
	}
	for depth := 2; depth <= 50; depth++ {
		children, err := l.fork(recorder{}, s, 1)
		if err != nil {
			return err
		}
		s = children[0]
		_, err = l.exec(s, "dd", "if=/bin/workload", "of="+ioFile, "bs=64k", "count=1", fmt.Sprint("seek=", depth*16),
			"oflag=direct", "conv=notrunc")
		if err == nil && depth%40 == 10 {
			err = l.forks(fmt.Sprint("fork/depth=", depth), s, 1, nil)
		}
		if err != nil {
			return err
		}
	}
	return l.throughput(caseDeepIO, s, 0)
}

func wideCase(count int) string { return fmt.Sprintf("fork/unsynced=8MiB/children=%d", count) }

func (l *linuxRun) crowds(s *sandbox.Sandbox) error {
	for _, count := range []int{1, 3, 16, 100} {
		if !l.wants(suiteLinux, wideCase(count)) {
			continue
		}
		for range max(l.samples/count, 1) {
			_, writeErr := l.exec(s, "dd", "if=/dev/zero", "of=unsynced", "bs=1M", "count=8", "conv=notrunc")
			children, err := l.fork(l.record(wideCase(count)), s, count)
			if err = errors.Join(writeErr, err, l.remove(children...)); err != nil {
				return fmt.Errorf("%s: %w", wideCase(count), err)
			}
		}
	}
	if !l.wants(suiteLinux, caseCrowd) {
		return nil
	}
	const count, watched = 100, 3 * time.Second
	alone, err := measureFootprint()
	if err != nil {
		return err
	}
	if _, err := s.Fork(l.ctx, sandbox.ForkOptions{Count: count}); err != nil {
		return err
	}
	time.Sleep(watched) // what a new child does once is not its idle cost
	first, firstErr := measureFootprint()
	time.Sleep(watched)
	last, lastErr := measureFootprint()
	r := l.record(caseCrowd)
	r.add(measureMemory, "MiB", float64(last.memory-alone.memory)/count/(1<<20))
	r.add(measureCPU, "%", 100*(last.cpu-first.cpu).Seconds()/last.at.Sub(first.at).Seconds()/count)
	return errors.Join(firstErr, lastErr)
}

func (l *linuxRun) old(s *sandbox.Sandbox) error {
	for range 499 {
		children, err := l.fork(recorder{}, s, 1)
		if err == nil {
			err = children[0].Remove(l.ctx)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(awaitIdle(), l.forks(caseOld, s, 1, nil))
}
