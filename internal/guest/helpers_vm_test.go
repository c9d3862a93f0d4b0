//go:build vm

package guest_test

import (
	"bytes"
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

// testTimeout bounds each wait. It is far more than any takes, also on an emulated host.
const testTimeout = 90 * time.Second

func (b *box) run(cmd guest.Command) (result guest.Result, stdout, stderr string) {
	b.t.Helper()
	var out, errs bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errs
	result, err := b.Exec(b.ctx, cmd)
	if err != nil {
		b.t.Fatalf("%q: %v\nstdout: %s\nstderr: %s", cmd.Args, err, &out, &errs)
	}
	return result, out.String(), errs.String()
}

func shell(script string) []string { return []string{"sh", "-ec", script} }

// shIn runs a script that must succeed, and returns its trimmed output.
func (b *box) shIn(container, script string) string {
	b.t.Helper()
	result, stdout, stderr := b.run(guest.Command{Container: container, Args: shell(script)})
	if result.ExitCode != 0 {
		b.t.Fatalf("%q exited %d\nstdout: %s\nstderr: %s", script, result.ExitCode, stdout, stderr)
	}
	return strings.TrimSpace(stdout)
}

func (b *box) sh(script string) string {
	b.t.Helper()
	return b.shIn("", script)
}

func (b *box) expect(script, want string) {
	b.t.Helper()
	if got := b.sh(script); got != want {
		b.t.Errorf("%q printed\n%s\nwant\n%s", script, got, want)
	}
}

func (b *box) must(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

func (b *box) refused(err error, want fault.Code) {
	b.t.Helper()
	if got := fault.CodeOf(err); got != want {
		b.t.Errorf("got %q (%v), want %q", got, err, want)
	}
}

// until waits in the guest for a shell condition that another process brings about.
func (b *box) until(condition string) {
	b.t.Helper()
	b.sh("until " + condition + "; do sleep 0.05; done")
}

// screen collects output, and lets a test wait for a part of it.
type screen struct {
	mu      sync.Mutex
	text    []byte
	seen    int
	changed chan struct{}
}

func newScreen() *screen { return &screen{changed: make(chan struct{}, 1)} }

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	s.text = append(s.text, p...)
	s.mu.Unlock()
	select {
	case s.changed <- struct{}{}:
	default:
	}
	return len(p), nil
}

// await returns once want appears after the text that was last awaited.
func (s *screen) await(ctx context.Context, t *testing.T, want string) {
	t.Helper()
	for {
		s.mu.Lock()
		text := string(s.text)
		s.mu.Unlock()
		if i := strings.Index(text[s.seen:], want); i >= 0 {
			s.seen += i + len(want)
			return
		}
		select {
		case <-s.changed:
		case <-ctx.Done():
			t.Fatalf("%q never appeared in %q", want, text)
		}
	}
}

type outcome struct {
	guest.Result
	err error
}

// start runs a command in the background.
func (b *box) start(ctx context.Context, cmd guest.Command) (*guest.Process, <-chan outcome) {
	b.t.Helper()
	p, err := b.Start(ctx, cmd)
	b.must(err)
	done := make(chan outcome, 1)
	go func() {
		result, err := p.Wait()
		done <- outcome{result, err}
	}()
	return p, done
}
