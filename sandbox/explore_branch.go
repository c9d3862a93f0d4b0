package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

const (
	tailSize        = 4 << 10
	maxFilesChanged = 200
)

// A branch is one candidate with its sandbox. Only its worker touches it until all have run.
type branch struct {
	Candidate
	e         *exploration
	sandbox   *sandbox
	container string // where its commands run
	ran       bool   // its body started
	outcome   Outcome
}

func (b *branch) emit(kind string, outcome *Outcome) {
	b.e.emit(ExploreEvent{Kind: kind, Index: b.outcome.Index, Branch: b.outcome.Name, Outcome: outcome})
}

// fail adds to the outcome's error.
func (b *branch) fail(err error) {
	if b.outcome.Error != "" {
		b.outcome.Error += "; "
	}
	b.outcome.Error += err.Error()
}

// run fills in the outcome. The body also stops when race ends.
func (b *branch) run(ctx, race context.Context) {
	err := cause(race)
	if err == nil {
		b.emit("started", nil)
		err = b.prepare(race)
	}
	if err != nil {
		b.fail(explain(race, err))
		return
	}
	body := b.runCommand
	if b.Func != nil {
		body = b.runFunc
	}
	b.ran = true
	start := time.Now()
	err = body(race)
	if b.outcome.ExitCode == nil {
		b.outcome.DurationMS = milliseconds(time.Since(start))
	}
	if err != nil {
		b.fail(err)
	}
	if ctx.Err() != nil {
		return
	}
	// Before the scorer, whose own traces are not the candidate's.
	b.collectChanges(ctx)
	if !errors.Is(err, types.ErrSuperseded) {
		b.score(ctx)
	}
}

func (b *branch) prepare(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, guestPatience, errSilent)
	defer cancel()
	if err := b.sandbox.Resume(ctx); err != nil {
		return err
	}
	if b.e.image != nil {
		var err error
		if _, b.container, err = b.sandbox.startContainer(ctx, *b.e.image, Command{Dir: guest.Workspace}); err != nil {
			return fmt.Errorf("start a container: %w", err)
		}
	}
	for _, file := range b.Files {
		if err := b.sandbox.WriteFile(ctx, file.Path, bytes.NewReader(file.Data), file.Mode); err != nil {
			return fmt.Errorf("write %s: %w", termtext.Name(file.Path), err)
		}
	}
	return nil
}

func (b *branch) shell(ctx context.Context, script string, stdout, stderr io.Writer) (Exit, error) {
	c := Shell(script)
	c.Container, c.Env, c.Dir, c.Timeout = b.container, slices.Concat(b.e.Env, b.Env), b.e.Dir, b.Timeout
	c.Stdout, c.Stderr = stdout, stderr
	return b.sandbox.Exec(ctx, c)
}

func (b *branch) timedOut() error { return fault.New(fault.Timeout, "timed out after %s", b.Timeout) }

func (b *branch) runCommand(ctx context.Context) error {
	o := &b.outcome
	both, stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	stdoutLog, stderrLog := b.openLog("stdout"), b.openLog("stderr")
	defer stdoutLog.close()
	defer stderrLog.close()
	exit, err := b.shell(ctx, b.Command, io.MultiWriter(both, stdout, stdoutLog), io.MultiWriter(both, stderr, stderrLog))
	o.Output, o.StdoutTail, o.StderrTail = both.String(), stdout.String(), stderr.String()
	if err != nil {
		return err
	}
	o.ExitCode, o.DurationMS, o.TimedOut = &exit.Code, exit.DurationMS, exit.TimedOut
	switch {
	case exit.TimedOut:
		return b.timedOut()
	case exit.Error != "":
		return errors.New(exit.Error)
	}
	o.OK = exit.Code == 0
	return nil
}

func (b *branch) runFunc(ctx context.Context) error {
	late := b.timedOut()
	ctx, cancel := context.WithTimeoutCause(ctx, b.Timeout, late)
	defer cancel()
	value, err := callUser(ctx, func() (any, error) { return b.Func(ctx, b.sandbox.handle) })
	b.outcome.Value, b.outcome.OK, b.outcome.TimedOut = value, err == nil, errors.Is(err, late)
	return err
}

// callUser turns a panic into an error, and stops waiting for a function that outlasts its context.
func callUser[T any](ctx context.Context, call func() (T, error)) (zero T, _ error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errors.New("the function ended its goroutine")}
		defer func() {
			if p := recover(); p != nil {
				r.err = fmt.Errorf("panic: %v", p)
			}
			done <- r
		}()
		r.value, r.err = call()
	}()
	select {
	case r := <-done:
		return r.value, explain(ctx, r.err)
	case <-ctx.Done():
		return zero, cause(ctx)
	}
}

func (b *branch) collectChanges(ctx context.Context) {
	o := &b.outcome
	err := b.sandbox.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, truncated, err := agent.Changes(ctx, b.container, maxFilesChanged)
		o.FilesTruncated = truncated || len(found) > maxFilesChanged
		for _, c := range found[:min(len(found), maxFilesChanged)] {
			o.FilesChanged = append(o.FilesChanged, Change{Path: c.Path, Change: c.Kind, Ignored: c.Ignored})
		}
		return err
	})
	if err != nil {
		o.FilesTruncated = true
		b.e.warn("the changed files of %s are unknown: %v", o.Name, err)
		return
	}
	if b.e.Log != nil {
		ctx, cancel := context.WithTimeoutCause(ctx, guestPatience, errSilent)
		defer cancel()
		log := b.openLog("patch")
		defer log.close()
		err := b.sandbox.Patch(ctx, DiffOptions{}, log)
		log.err = cmp.Or(log.err, err)
	}
}

func (b *branch) score(ctx context.Context) {
	var score float64
	var err error
	switch {
	case b.e.Score != nil:
		b.emit("scoring", nil)
		ctx, cancel := context.WithTimeoutCause(ctx, b.Timeout, b.timedOut())
		defer cancel()
		outcome := b.outcome
		score, err = callUser(ctx, func() (float64, error) { return b.e.Score(ctx, b.sandbox.handle, outcome) })
	case !b.outcome.OK:
	case b.e.ScoreCommand != "":
		b.emit("scoring", nil)
		score, err = b.runScoreCommand(ctx)
	default:
		score = 1
	}
	if err == nil && (math.IsNaN(score) || math.IsInf(score, 0)) {
		err = fmt.Errorf("%v is not a finite number", score)
	}
	if err != nil {
		b.fail(fmt.Errorf("score: %w", err))
		return
	}
	b.outcome.Score = score
}

func (b *branch) runScoreCommand(ctx context.Context) (float64, error) {
	stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	switch exit, err := b.shell(ctx, b.e.ScoreCommand, stdout, stderr); {
	case err != nil:
		return 0, err
	case exit.TimedOut:
		return 0, b.timedOut()
	case exit.Code != 0:
		return 0, fmt.Errorf("the command exited with %d, and its errors end with %.200q", exit.Code, lastLine(stderr.String()))
	}
	return parseScore(stdout.String())
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return strings.TrimSpace(text[strings.LastIndexAny(text, "\r\n")+1:])
}

func parseScore(output string) (float64, error) {
	line := lastLine(output)
	score, err := strconv.ParseFloat(line, 64)
	if err != nil || math.IsNaN(score) || math.IsInf(score, 0) {
		return 0, fmt.Errorf("the command's last line, %.80q, is not a number", line)
	}
	return score, nil
}

// A branchLog never fails a write: a log that cannot be kept earns a warning, and does not spoil the branch.
type branchLog struct {
	b      *branch
	stream string
	to     io.WriteCloser // nil if there is none
	err    error
}

func (b *branch) openLog(stream string) *branchLog {
	log := &branchLog{b: b, stream: stream}
	if b.e.Log != nil {
		if log.to, log.err = b.e.Log(b.outcome.Name, stream); log.err != nil {
			log.to = nil
		}
	}
	return log
}

func (l *branchLog) Write(p []byte) (int, error) {
	if l.to != nil && l.err == nil {
		_, l.err = l.to.Write(p)
	}
	return len(p), nil
}

func (l *branchLog) close() {
	if l.to != nil {
		l.err = cmp.Or(l.err, l.to.Close())
	}
	if l.err != nil {
		l.b.e.warn("the %s log of %s is incomplete: %v", l.stream, l.b.outcome.Name, l.err)
	}
}
