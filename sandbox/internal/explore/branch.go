package explore

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	tailSize        = 4 << 10
	maxFilesChanged = 200
)

// A branch is one candidate with its sandbox. Only its worker touches it until all have run.
type branch struct {
	types.Candidate
	e         *exploration
	sandbox   *types.Sandbox
	container string // where its commands run
	ran       bool   // its body started
	outcome   types.Outcome

	harm                 Harm // as last examined
	scored, scorerFailed bool
}

func (b *branch) emit(kind string, outcome *types.Outcome) {
	b.e.emit(types.ExploreEvent{Kind: kind, Index: b.outcome.Index, Branch: b.outcome.Name, Outcome: outcome})
}

// fail adds to the outcome's error.
func (b *branch) fail(err error) {
	if b.outcome.Error != "" {
		b.outcome.Error += "; "
	}
	b.outcome.Error += err.Error()
	b.outcome.Traceback += fault.TraceOf(err)
}

// run fills in the outcome. The body also stops when race ends.
func (b *branch) run(ctx, race context.Context) {
	defer fault.Recover(func(err error) {
		b.fail(err)
		b.outcome.OK, b.outcome.Score, b.outcome.Cause = false, 0, Crashed
	})
	err := fault.Cause(race)
	if err == nil {
		b.emit("started", nil)
		err = b.prepare(race)
	}
	if err != nil {
		if b.fail(fault.Explain(race, err)); race.Err() == nil {
			b.outcome.Cause = NotStarted
		}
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
		b.outcome.DurationMS = types.Milliseconds(time.Since(start))
	}
	if err != nil {
		b.fail(err)
	}
	if ctx.Err() != nil {
		return
	}
	superseded := errors.Is(err, types.ErrSuperseded)
	if !superseded {
		b.examine(ctx)
	}
	// Before the scorer, whose own traces are not the candidate's.
	b.collectChanges(ctx)
	if !superseded && !b.harm.Fatal {
		b.score(ctx)
	}
}

func (b *branch) prepare(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, b.e.host.GuestTimeout, types.ErrNoAnswer)
	defer cancel()
	if err := b.sandbox.Resume(ctx); err != nil {
		return err
	}
	if start := b.e.host.StartContainer; start != nil {
		var err error
		if b.container, err = start(ctx, b.sandbox); err != nil {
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

func (b *branch) shell(ctx context.Context, script string, stdout, stderr io.Writer) (types.Exit, error) {
	c := types.Shell(script)
	c.Container, c.Env, c.Dir, c.Timeout = b.container, slices.Concat(b.e.Env, b.Env), b.e.Dir, b.Timeout
	c.Stdout, c.Stderr = stdout, stderr
	return b.sandbox.Exec(ctx, c)
}

func (b *branch) timedOut() error { return fault.New(fault.Timeout, "timed out after %s", b.Timeout) }

func (b *branch) runCommand(ctx context.Context) error {
	o := &b.outcome
	both, stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	outLog, errLog := local.OpenLog(b.e.Log, o.Name, "stdout"), local.OpenLog(b.e.Log, o.Name, "stderr")
	defer outLog.Close(nil, b.e.warn)
	defer errLog.Close(nil, b.e.warn)
	exit, err := b.shell(ctx, b.Command, io.MultiWriter(both, stdout, outLog), io.MultiWriter(both, stderr, errLog))
	o.Output, o.StdoutTail, o.StderrTail = both.String(), stdout.String(), stderr.String()
	if code := fault.CodeOf(err); code == fault.Invalid || code == fault.Exhausted {
		o.Cause = NotStarted
	}
	if err != nil {
		return err
	}
	o.ExitCode, o.DurationMS, o.TimedOut = &exit.Code, exit.DurationMS, exit.TimedOut
	switch {
	case exit.TimedOut:
		return b.timedOut()
	case exit.Error != "":
		o.Cause = NotStarted
		return errors.New(exit.Error)
	}
	o.OK = exit.Code == 0
	return nil
}

func (b *branch) runFunc(ctx context.Context) error {
	late := b.timedOut()
	ctx, cancel := context.WithTimeoutCause(ctx, b.Timeout, late)
	defer cancel()
	value, err := local.Call(ctx, func() (any, error) { return b.Func(ctx, b.sandbox) })
	value, exitCode := local.Unpack(value)
	if err == nil && exitCode != 0 {
		b.outcome.Cause = ExecFailed
		b.caution(fmt.Sprintf("the function returned the result of a command that exited with %d", exitCode))
	}
	b.outcome.Value, b.outcome.OK, b.outcome.TimedOut = value, err == nil, errors.Is(err, late)
	return err
}

func (b *branch) collectChanges(ctx context.Context) {
	o := &b.outcome
	found, truncated, err := b.e.host.Changes(ctx, b.sandbox, b.container, maxFilesChanged)
	o.FilesChanged, o.FilesTruncated = append(o.FilesChanged, found...), truncated
	if err != nil {
		o.FilesTruncated = true
		b.e.warn("the changed files of %s are unknown: %v", o.Name, err)
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, b.e.host.GuestTimeout, types.ErrNoAnswer)
	defer cancel()
	if added, removed, err := b.e.host.Lines(ctx, b.sandbox, found, truncated); err == nil {
		o.LinesAdded, o.LinesRemoved = &added, &removed
	}
	if b.e.Log != nil {
		log := local.OpenLog(b.e.Log, o.Name, "patch")
		log.Close(b.sandbox.Patch(ctx, types.DiffOptions{}, log), b.e.warn)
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
		score, err = local.Call(ctx, func() (float64, error) { return b.e.Score(ctx, b.sandbox, outcome) })
	case !b.outcome.OK:
		return
	case b.e.ScoreCommand != "":
		b.emit("scoring", nil)
		score, err = b.runScoreCommand(ctx)
	default:
		b.outcome.Score, b.scored = 1, true
		return
	}
	if err = cmp.Or(err, local.CheckScore(score)); err != nil {
		b.fail(fmt.Errorf("score: %w", err))
		b.outcome.Cause, b.scorerFailed = cmp.Or(b.outcome.Cause, ScorerFailed), true
	} else {
		b.outcome.Score, b.scored = score, true
	}
	b.examine(ctx)
}

func (b *branch) runScoreCommand(ctx context.Context) (float64, error) {
	stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	switch exit, err := b.shell(ctx, b.e.ScoreCommand, stdout, stderr); {
	case err != nil:
		return 0, err
	case exit.TimedOut:
		return 0, b.timedOut()
	case exit.Code != 0:
		return 0, fmt.Errorf("the command exited with %d, and its errors end with %.200q",
			exit.Code, lastLine(stderr.String()))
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
	if err != nil || local.CheckScore(score) != nil {
		return 0, fmt.Errorf("the command's last line, %.80q, is not a number", line)
	}
	return score, nil
}
