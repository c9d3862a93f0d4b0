package compat

import (
	"context"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// commandTimeout is enough for a command that boots Linux in a busy lab.
const commandTimeout = 6 * time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// output runs a command that has to succeed, and returns its standard output.
func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	return outputWithStatus(t, cmd, 0)
}

func outputWithStatus(t *testing.T, cmd *exec.Cmd, status int) string {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	start := time.Now()
	err := cmd.Run()
	if took := time.Since(start); took > 3*time.Second {
		t.Logf("%.0f s: %.60s", took.Seconds(), strings.Join(cmd.Args[1:], " "))
	}
	if cmd.ProcessState.ExitCode() != status {
		t.Fatalf("%s: %v, want status %d\n%s%s", cmd, err, status, &stdout, &stderr)
	}
	return stdout.String()
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// A user runs one version's programs, with a home of their own.
type user struct {
	version
	home string
	env  []string
	keys jsonKeys // of all that json has returned
}

func newUser(t *testing.T, v version, env ...string) *user {
	t.Helper()
	// Not under TMPDIR, which may be too long for a socket's path.
	home, err := os.MkdirTemp("/tmp", "kosa8-compat-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(home)) })
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "KOSA8_") && !strings.HasPrefix(entry, "KOSA8_LAB_")
	})
	return &user{v, home, slices.Concat(inherited, []string{"KOSA8_HOME=" + home}, env), jsonKeys{}}
}

// command prepares a program, which is the user's own version of it if it is one of kosa8's.
func (u *user) command(t *testing.T, program string, args ...string) *exec.Cmd {
	if strings.HasPrefix(program, "kosa8") {
		program = filepath.Join(u.bin, program)
	}
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.WaitDelay = slices.Clone(u.env), 10*time.Second
	return cmd
}

// json runs a command of kosa8, such as "sandbox ls", with --json. It notes the keys, and returns the document.
func (u *user) json(t *testing.T, command string, args ...string) string {
	t.Helper()
	return u.jsonWithStatus(t, 0, command, args...)
}

func (u *user) jsonWithStatus(t *testing.T, status int, command string, args ...string) string {
	t.Helper()
	words := slices.Concat([]string{"--json"}, strings.Fields(command), args)
	text := outputWithStatus(t, u.command(t, "kosa8", words...), status)
	u.keys.add(command, "", decode[any](t, text))
	return text
}

// startDaemon starts a daemon on the home's socket. It runs no guest, so it needs no lab.
func (u *user) startDaemon(t *testing.T) {
	t.Helper()
	u.json(t, "daemon start")
	stop := u.command(t, "kosa8", "daemon", "stop")
	t.Cleanup(func() { output(t, stop) })
}
