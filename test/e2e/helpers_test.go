//go:build vm

package e2e

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// commandTimeout is enough for the first create in a busy lab, which boots Linux.
const commandTimeout = 6 * time.Minute

// command prepares a program that reaches the daemon. It is killed if it outlives the test.
func command(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	if name == "kosa8" || name == "kosa8-lab" {
		name = binary(name)
	}
	env := environ(t)
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env, cmd.WaitDelay = env, 10*time.Second
	return cmd
}

type result struct {
	stdout, stderr string
	code           int
}

func run(t testing.TB, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatalf("%s: %v", cmd, err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func kosa8(t testing.TB, args ...string) result {
	t.Helper()
	return run(t, command(t, "kosa8", args...))
}

func mustKosa8(t testing.TB, args ...string) string {
	t.Helper()
	r := kosa8(t, args...)
	if r.code != 0 {
		t.Fatalf("kosa8 %q: status %d\n%s%s", args, r.code, r.stdout, r.stderr)
	}
	return r.stdout
}

func kosa8JSON[T any](t testing.TB, args ...string) (value T) {
	t.Helper()
	text := mustKosa8(t, append([]string{"--json"}, args...)...)
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("kosa8 --json %q: %v\n%s", args, err, text)
	}
	return value
}

// uniqueName returns a new name. When the test ends, every sandbox whose name starts with it is removed.
func uniqueName(t testing.TB) string {
	name := "t" + strings.ToLower(rand.Text()[:7])
	t.Cleanup(func() {
		if names := sandboxNames(t, name); len(names) > 0 {
			mustKosa8(t, append([]string{"sandbox", "rm", "-f"}, names...)...)
		}
	})
	return name
}

func newSandbox(t testing.TB, createFlags ...string) string {
	t.Helper()
	name := uniqueName(t)
	mustKosa8(t, append([]string{"sandbox", "create", name}, createFlags...)...)
	return name
}

func sandboxNames(t testing.TB, prefix string) (names []string) {
	t.Helper()
	for _, name := range strings.Fields(mustKosa8(t, "sandbox", "ls", "-q")) {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names
}

// eventually waits for something that nothing announces.
func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}
