package mcp

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	// defaultExecTimeout keeps a command that never ends from taking the agent with it.
	defaultExecTimeout = 2 * time.Minute
	// detachWait is how long a detached command has to fail at once, as when the shell finds no such program.
	detachWait = time.Second
	// noExitCode is that of a command which has not ended by itself.
	noExitCode = -1
)

type execInput struct {
	target
	Command  string            `json:"command" jsonschema:"run with sh -c"`
	Env      map[string]string `json:"env,omitempty"`
	Dir      string            `json:"cwd,omitempty" jsonschema:"default /workspace"`
	User     string            `json:"user,omitempty"`
	Stdin    string            `json:"stdin,omitempty"`
	Timeout  float64           `json:"timeout_seconds,omitempty"`
	Detach   bool              `json:"detach,omitempty"`
	Wait     float64           `json:"wait_seconds,omitempty"`
	MaxBytes int               `json:"max_bytes,omitempty"`
}

func (execInput) descriptions() map[string]string {
	return map[string]string{
		"timeout_seconds": "kill the command after this long; default 120, or never with detach",
		"detach":          "leave it running as a job, unless it ends within a second; for servers",
		"wait_seconds":    waitHelp + ". It has no effect with stdin",
		"max_bytes":       "how much of the end of each stream to return; default 16384, at most 262144",
	}
}

type execOutput struct {
	ExitCode        int     `json:"exit_code"`
	TimedOut        bool    `json:"timed_out"`
	Stdout          string  `json:"stdout"`
	Stderr          string  `json:"stderr"`
	StdoutTruncated bool    `json:"stdout_truncated" jsonschema:"the start of stdout was cut"`
	StderrTruncated bool    `json:"stderr_truncated" jsonschema:"the start of stderr was cut"`
	DurationMS      float64 `json:"duration_ms"`
	Warning         string  `json:"warning,omitempty" jsonschema:"such as that memory ran out, or servers were lost"`

	Refused string `json:"refused,omitempty" jsonschema:"traffic that the sandbox's egress rules stopped meanwhile"`
	Job     string `json:"job,omitempty" jsonschema:"for sandbox_job_wait and the other job tools"`
	Running bool   `json:"running,omitempty" jsonschema:"it has not ended; exit_code is then -1, or 0 with detach"`
}

func (s *server) exec(ctx context.Context, _ *reporter, in execInput) (execOutput, error) {
	limit, limitErr := outputLimit(in.MaxBytes)
	env, envErr := environment(in.Env)
	patience, waitErr := s.patience(in.Wait)
	if err := cmp.Or(limitErr, envErr, waitErr); err != nil {
		return execOutput{}, err
	}
	stdout, stderr := termtext.NewTail(limit), termtext.NewTail(limit)
	command := client.Shell(in.Command)
	command.Env, command.Dir, command.User = env, in.Dir, in.User
	command.Stdout, command.Stderr, command.Timeout = stdout, stderr, seconds(in.Timeout)
	if in.Detach {
		patience = cmp.Or(seconds(in.Wait), detachWait)
	} else {
		command.Timeout = cmp.Or(command.Timeout, defaultExecTimeout)
	}
	if in.Stdin != "" {
		command.Stdin = strings.NewReader(in.Stdin)
	}
	command.Detach = in.Detach || patience > 0 && in.Stdin == ""
	exit, err := s.client.Sandbox(in.Name).Exec(ctx, command)
	if err != nil || !command.Detach || exit.Error != "" {
		return describeExit(exit, stdout, stderr), err
	}
	out := execOutput{ExitCode: noExitCode, Running: true}
	if exit.Job != "" { // or else its warning says why
		job, err := s.awaitJob(ctx, exit.Job, patience)
		if err == nil {
			out, err = s.commandOutput(ctx, job, limit)
		}
		if err != nil {
			return out, err
		}
	}
	if out.Running && in.Detach {
		out.ExitCode = 0
	}
	out.Warning = strings.Trim(exit.Warning+"; "+out.Warning, "; ")
	return out, nil
}

func describeExit(exit client.Exit, stdout, stderr *termtext.Tail) execOutput {
	return execOutput{
		ExitCode: exit.Code, TimedOut: exit.TimedOut, DurationMS: exit.DurationMS,
		Stdout: stdout.String(), StdoutTruncated: stdout.Truncated(), Warning: exit.Warning,
		Stderr: stderr.String(), StderrTruncated: stderr.Truncated(), Refused: exit.Refused,
	}
}

// commandOutput describes a command's job, with the end of its output.
func (s *server) commandOutput(ctx context.Context, job client.Job, limit int) (execOutput, error) {
	stdout, stderr := termtext.NewTail(limit), termtext.NewTail(limit)
	err := s.client.JobLogs(ctx, job.ID, client.JobLogOptions{Stdout: stdout, Stderr: stderr})
	out := describeExit(*cmp.Or(job.Exit, &client.Exit{Code: noExitCode, Warning: job.Error}), stdout, stderr)
	out.Job, out.Running = job.ID, job.State == types.JobRunning
	return out, err
}
