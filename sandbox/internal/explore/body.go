package explore

import (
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
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

const (
	tailSize        = 4 << 10
	maxFilesChanged = 200
)

func (b *branch) runBody(race context.Context) {
	body := b.runCommand
	if b.Func != nil {
		body = b.runFunc
	}
	start := time.Now()
	err := body(race)
	if b.Outcome.ExitCode == nil {
		if b.e.resumed {
			start = b.e.job.Summary().Branches[b.Outcome.Index-1].Started
		}
		b.Outcome.DurationMS = types.Milliseconds(time.Since(start))
	}
	switch {
	case err == nil:
	case errors.Is(err, types.ErrSuperseded):
		b.fail(err)
		b.CutShort = true
	case race.Err() != nil || b.Func == nil && fault.CodeOf(err) == fault.NotFound: // someone has removed it
		b.abort(Canceled, err)
	case b.e.resumed && fault.CodeOf(err) == fault.Incompatible:
		b.abort(Lost, fmt.Errorf("its command may still be running, but cannot be followed: %w", err))
	default:
		b.fail(err)
	}
}

// shell runs the command of the present stage, or finds it running. log is nil if its output is not kept.
func (b *branch) shell(ctx context.Context, script string, stdout, stderr io.Writer,
	log *jobs.Command) (types.Exit, error) {
	c := types.Shell(script)
	c.Container, c.Env, c.Dir, c.Timeout = b.Container, slices.Concat(b.e.Env, b.Env), b.e.Dir, b.Timeout
	c.Stdout, c.Stderr = stdout, stderr
	if !b.e.job.Detached() {
		return b.sandbox.Exec(ctx, c)
	}
	task := jobs.Task{ID: b.e.job.TaskID(uint8(b.Stage)), Log: log, Resumed: b.e.resumed && b.Stage == b.interrupted}
	return b.e.host.Run(ctx, b.sandbox, c, task)
}

func (b *branch) timedOut() error { return fault.New(fault.Timeout, "timed out after %s", b.Timeout) }

func (b *branch) runCommand(ctx context.Context) error {
	o := &b.Outcome
	both, stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	outLog, errLog := local.OpenLog(b.e.Log, o.Name, "stdout"), local.OpenLog(b.e.Log, o.Name, "stderr")
	defer outLog.Close(nil, b.warn)
	defer errLog.Close(nil, b.warn)
	toStdout, toStderr := io.MultiWriter(both, stdout, outLog), io.MultiWriter(both, stderr, errLog)
	if b.e.resumed {
		_ = b.command().Replay(context.WithoutCancel(ctx), false, toStdout, toStderr) // if not, the tails start later
	}
	keptOut, keptErr := b.command().Writers()
	exit, err := b.shell(
		ctx,
		b.Command,
		io.MultiWriter(toStdout, keptOut),
		io.MultiWriter(toStderr, keptErr),
		b.command(),
	)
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
	if o.OK = exit.Code == 0; !o.OK && exit.Refused != "" {
		b.caution(exit.Refused)
	}
	return nil
}

func (b *branch) runFunc(ctx context.Context) error {
	late := b.timedOut()
	ctx, cancel := context.WithTimeoutCause(ctx, b.Timeout, late)
	defer cancel()
	value, err := local.Call(ctx, func() (any, error) { return b.Func(ctx, b.sandbox) })
	value, exitCode := local.Unpack(value)
	if err == nil && exitCode != 0 {
		b.Outcome.Cause = ExecFailed
		b.caution(fmt.Sprintf("the function returned the result of a command that exited with %d", exitCode))
	}
	b.Outcome.Value, b.Outcome.OK, b.Outcome.TimedOut = value, err == nil, errors.Is(err, late)
	return err
}

func (b *branch) collectChanges(ctx context.Context) {
	o := &b.Outcome
	found, truncated, err := b.e.host.Changes(ctx, b.sandbox, b.Container, maxFilesChanged)
	o.FilesChanged, o.FilesTruncated = append(o.FilesChanged, found...), truncated
	if err != nil {
		o.FilesTruncated = true
		b.warn("the changed files of %s are unknown: %v", o.Name, err)
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, b.e.host.GuestTimeout, types.ErrNoAnswer)
	defer cancel()
	if added, removed, err := b.e.host.Lines(ctx, b.sandbox, found, truncated); err == nil {
		o.LinesAdded, o.LinesRemoved = &added, &removed
	}
	// A patch takes a look at every file, which is not worth a waiting caller's time if the branch changed none.
	changed := truncated || slices.ContainsFunc(found, func(c types.Change) bool { return !c.Ignored })
	if !changed && b.e.Log == nil && !b.e.job.Detached() {
		return
	}
	log := local.OpenLog(b.e.Log, o.Name, "patch")
	var failure error
	unkept := b.command().KeepPatch(func(w io.Writer) error {
		failure = b.sandbox.Patch(ctx, types.DiffOptions{}, io.MultiWriter(log, w))
		return failure
	})
	if log.Close(failure, b.warn); failure == nil && unkept != nil {
		b.warn("the patch of %s was not kept: %v", o.Name, unkept)
	}
}

func (b *branch) score(ctx context.Context) {
	var score float64
	var err error
	switch {
	case b.e.Score != nil:
		b.announce(types.BranchScoring)
		b.emit(types.BranchScoring, nil)
		ctx, cancel := context.WithTimeoutCause(ctx, b.Timeout, b.timedOut())
		defer cancel()
		outcome := b.Outcome
		score, err = local.Call(ctx, func() (float64, error) { return b.e.Score(ctx, b.sandbox, outcome) })
	case !b.Outcome.OK:
		return
	case b.e.ScoreCommand != "":
		b.announce(types.BranchScoring)
		b.emit(types.BranchScoring, nil)
		score, err = b.runScoreCommand(ctx)
	default:
		b.Outcome.Score, b.Scored = 1, true
		return
	}
	if err = cmp.Or(err, local.CheckScore(score)); err != nil {
		b.fail(fmt.Errorf("score: %w", err))
		b.Outcome.Cause, b.ScorerFailed = cmp.Or(b.Outcome.Cause, ScorerFailed), true
	} else {
		b.Outcome.Score, b.Scored = score, true
	}
	b.examine(ctx)
}

func (b *branch) runScoreCommand(ctx context.Context) (float64, error) {
	stdout, stderr := termtext.NewTail(tailSize), termtext.NewTail(tailSize)
	switch exit, err := b.shell(ctx, b.e.ScoreCommand, stdout, stderr, nil); {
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
