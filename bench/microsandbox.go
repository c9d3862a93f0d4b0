package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

// Both programs are timed as a user runs them, from the command's start to its end.
const (
	suiteCommand = "kosa8-command"
	suiteRival   = "microsandbox"

	caseCommands      = "commands"
	measureCreateExec = "create and exec"
	measureExec       = "exec"
)

// A commandLine drives one of the two. Each of its commands is followed by a sandbox's name.
type commandLine struct {
	suite                string
	create, exec, remove []string
}

// commands compares the command lines. It takes microsandbox's root folder from s, so that both run the same BusyBox.
func (l *linuxRun) commands(s *sandbox.Sandbox) (err error) {
	if !l.wants(suiteLinux, caseCommands) {
		return nil
	}
	lines := []commandLine{{
		suiteCommand,
		[]string{"kosa8", "sandbox", "create", "--cpus", "1", "--memory", "512M", "--egress", "deny"},
		[]string{"kosa8", "sandbox", "exec"}, []string{"kosa8", "sandbox", "rm"},
	}}
	env := append(os.Environ(), "KOSA8_HOME="+filepath.Join(l.dir, "commands"), "MSB_HOME="+filepath.Join(l.dir, "msb"))
	// The Makefile fetches it only where its makers' build runs.
	if libraries, _ := filepath.Glob(filepath.Join(l.tools, "microsandbox/lib/libkrunfw.so*")); libraries != nil {
		root, msb := filepath.Join(l.dir, "msb-root"), filepath.Join(l.tools, "microsandbox/bin/msb")
		if err := l.copyBusyBox(s, root); err != nil {
			return err
		}
		env = append(env, "MSB_LIBKRUNFW_PATH="+libraries[0])
		lines = append(lines, commandLine{
			suiteRival, []string{msb, "create", "--no-net", "-c", "1", "-m", "512M", root, "-n"},
			[]string{msb, "exec"}, []string{msb, "rm", "--force"},
		})
	}
	run := func(program []string, args ...string) (string, error) {
		cmd := exec.CommandContext(l.ctx, program[0], append(program[1:len(program):len(program)], args...)...)
		cmd.Env = env
		output, err := cmd.Output()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok {
			err = fmt.Errorf("%s: %w: %s", cmd, err, exit.Stderr)
		}
		return string(output), err
	}
	defer func() {
		_, stopErr := run([]string{"kosa8", "daemon", "stop"})
		err = errors.Join(err, stopErr)
	}()
	// The first of each is left out: it starts the daemon and boots the template, or makes the database.
	for n := range 1 + l.samples {
		for _, c := range lines {
			r := recorder{l.results, c.suite, caseCommands}
			if n == 0 {
				r.results = new(Results)
			}
			if err := c.sample(r, l.unique("command"), run); err != nil {
				return err
			}
		}
		if n == 0 { // leaves nothing of the template to be stored during a sample
			if _, err := run([]string{"kosa8", "daemon", "stop"}); err != nil {
				return err
			}
			if err := lines[0].sample(recorder{results: new(Results)}, l.unique("command"), run); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c commandLine) sample(r recorder, name string, run func([]string, ...string) (string, error)) (err error) {
	start := time.Now()
	if _, err := run(c.create, name); err != nil {
		return err
	}
	defer func() {
		_, removeErr := run(c.remove, name)
		err = errors.Join(err, removeErr)
	}()
	for _, measure := range []string{measureCreateExec, "second exec", measureExec} {
		if output, err := run(c.exec, name, "--", "sh", "-c", "echo hi"); err != nil || output != "hi\n" {
			return errors.Join(err, fmt.Errorf("%s printed %q", c.suite, output))
		}
		r.time(measure, time.Since(start))
		start = time.Now()
	}
	return nil
}

func (l *linuxRun) copyBusyBox(s *sandbox.Sandbox, root string) error {
	program, err := l.exec(s, "cat", "/bin/busybox")
	return errors.Join(err,
		os.MkdirAll(root+"/bin", 0o755), os.MkdirAll(root+"/etc", 0o755),
		os.WriteFile(root+"/bin/sh", []byte(program.String()), 0o755),
		os.WriteFile(root+"/etc/passwd", []byte("root:x:0:0::/:/bin/sh\n"), 0o644))
}
