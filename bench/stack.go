package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/dev/teststack"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

const (
	caseStack = "compose"

	measureStackFork = "fork to first answer"
	measureStackUp   = "compose up to first answer"

	stackSamples = 3
)

// stack compares a fork of a warm Compose stack with bringing it up again. The images and the seeded volume are kept
// for that, and the time to take it down is not counted.
func (l *linuxRun) stack(s *sandbox.Sandbox) error {
	compose, err := os.Open(filepath.Join(l.tools, "docker-compose"))
	if err != nil {
		fmt.Fprintf(os.Stderr, "bench: %s/%s is left out, as it needs Compose: %v\n", suiteLinux, caseStack, err)
		return nil
	}
	defer compose.Close()
	l.wants(suiteLinux, caseStack)
	if err := l.startStack(s, compose); err != nil {
		return err
	}
	answer := func(measure string, start time.Time, s *sandbox.Sandbox, script string) error {
		output, err := l.exec(s, "sh", "-ec", script)
		if err == nil && output.String() != teststack.Seeded {
			err = fmt.Errorf("the stack answers %q", output)
		}
		if err == nil {
			l.record(caseStack).time(measure, output.at.Sub(start))
		}
		return err
	}
	for range stackSamples {
		if _, err := l.exec(s, "docker", "compose", "down"); err != nil {
			return err
		}
		up := "docker compose up -d >&2; timeout 600 sh -c 'until " + teststack.Query + "; do sleep 0.1; done'"
		if err := answer(measureStackUp, time.Now(), s, up); err != nil {
			return err
		}
		start := time.Now()
		forked, err := s.Fork(l.ctx, sandbox.ForkOptions{Count: 1, Prefix: l.unique("fork") + "-"})
		if err != nil {
			return err
		}
		child := forked.Sandboxes[0].Sandbox
		if err := errors.Join(
			answer(measureStackFork, start, child, teststack.Query),
			child.Remove(l.ctx),
		); err != nil {
			return err
		}
	}
	return nil
}

func (l *linuxRun) startStack(s *sandbox.Sandbox, compose io.Reader) error {
	dir := filepath.Join(l.dir, teststack.Dir)
	if err := os.CopyFS(l.dir, teststack.Files); err != nil {
		return err
	}
	err := errors.Join(
		s.CopyIn(l.ctx, dir+"/.", "/workspace"),
		s.WriteFile(l.ctx, teststack.ComposePath, compose, 0o755),
	)
	if err == nil {
		_, err = l.exec(s, "sh", "up.sh")
	}
	return err
}
