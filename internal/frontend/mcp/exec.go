package mcp

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// defaultExecTimeout keeps a command that never ends from taking the agent with it.
const defaultExecTimeout = 2 * time.Minute

type execInput struct {
	target
	Command  string            `json:"command" jsonschema:"run with sh -c"`
	Env      map[string]string `json:"env,omitempty"`
	Dir      string            `json:"cwd,omitempty" jsonschema:"default /workspace"`
	User     string            `json:"user,omitempty"`
	Stdin    string            `json:"stdin,omitempty"`
	Timeout  float64           `json:"timeout_seconds,omitempty"`
	Detach   bool              `json:"detach,omitempty"`
	MaxBytes int               `json:"max_bytes,omitempty"`
}

func (execInput) descriptions() map[string]string {
	return map[string]string{
		"timeout_seconds": "kill the command after this long; default 120, or never with detach",
		"detach":          "return once it has started, and drop its output; for servers",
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
}

func (s *server) exec(ctx context.Context, _ *reporter, in execInput) (execOutput, error) {
	limit, limitErr := outputLimit(in.MaxBytes)
	env, envErr := environment(in.Env)
	if err := cmp.Or(limitErr, envErr); err != nil {
		return execOutput{}, err
	}
	stdout, stderr := termtext.NewTail(limit), termtext.NewTail(limit)
	command := client.Shell(in.Command)
	command.Env, command.Dir, command.User, command.Detach = env, in.Dir, in.User, in.Detach
	command.Stdout, command.Stderr, command.Timeout = stdout, stderr, seconds(in.Timeout)
	if !in.Detach {
		command.Timeout = cmp.Or(command.Timeout, defaultExecTimeout)
	}
	if in.Stdin != "" {
		command.Stdin = strings.NewReader(in.Stdin)
	}
	exit, err := s.client.Sandbox(in.Name).Exec(ctx, command)
	return execOutput{exit.Code, exit.TimedOut, stdout.String(), stderr.String(),
		stdout.Truncated(), stderr.Truncated(), exit.DurationMS, exit.Warning}, err
}
