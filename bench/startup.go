package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"
)

const (
	suiteStartup = "startup"

	caseEmpty   = "empty"
	caseVersion = "version"
	caseList    = "sandbox-ls"

	measureSpent = "CPU time"
)

// runStartup samples an empty Go program and two commands in turn, so that the host's load falls on all alike.
func runStartup(ctx context.Context, o options, results *Results) (err error) {
	commands := map[string][]string{
		caseEmpty:   {filepath.Join(o.tools, "empty")},
		caseVersion: {"kosa8", "version"},
		caseList:    {"kosa8", "sandbox", "ls"},
	}
	names := slices.DeleteFunc([]string{caseEmpty, caseVersion, caseList}, func(name string) bool {
		return !o.wants(suiteStartup, name)
	})
	env := append(os.Environ(), "KOSA8_HOME="+filepath.Join(o.dir, suiteStartup), "KOSA8_HOST=")
	if slices.Contains(names, caseList) {
		defer func() {
			_, stopErr := cpuTime(context.WithoutCancel(ctx), env, "kosa8", "daemon", "stop")
			err = errors.Join(err, stopErr)
		}()
		if _, err := cpuTime(ctx, env, "kosa8", "daemon", "start"); err != nil {
			return err
		}
	}
	for range max(o.samples, minAlternating) {
		for _, name := range names {
			spent, err := cpuTime(ctx, env, commands[name]...)
			if err != nil {
				return err
			}
			recorder{results, suiteStartup, name}.time(measureSpent, spent)
		}
	}
	return nil
}

// cpuTime runs a command, and returns its user and system time.
func cpuTime(ctx context.Context, env []string, args ...string) (time.Duration, error) {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = env
	if output, err := cmd.CombinedOutput(); err != nil {
		return 0, fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime(), nil
}
