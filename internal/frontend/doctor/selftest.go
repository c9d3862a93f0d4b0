package doctor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	selfTestTTL    = 15 * time.Minute // in case this process is killed
	commandTimeout = time.Minute

	// keeperScript leaves a process that holds one word in memory, and swaps it for each word that it is sent.
	keeperScript = `set -e; mkfifo /tmp/ask /tmp/answer; echo original >owner
(word=original; while read -r next <&3; do echo "$word" >&4; word=$next; done) ` +
		`3<>/tmp/ask 4<>/tmp/answer >/dev/null 2>&1 &`
	// swapScript prints the words in memory and on disk, and random bytes, and then makes both words $WORD.
	swapScript = `set -e; read -r random </proc/sys/kernel/random/uuid; read -r file <owner
echo "$WORD" >/tmp/ask; read -r memory </tmp/answer; echo "$WORD" >owner; echo "$memory $file $random"`
)

type selfTest struct {
	client    *client.Client
	name      string
	sandboxes []*client.Sandbox // the parent, and then its children
}

// SelfTest makes a real sandbox, forks it, checks that the copies are exact and isolated, and removes them. It reports
// each step as it ends, and stops at the first that fails. With timings, it also forks and rewinds many times.
func SelfTest(ctx context.Context, c *client.Client, timings bool, report func(Check)) {
	t := &selfTest{client: c, name: "self-test-" + strings.ToLower(rand.Text()[:8])}
	step := func(ctx context.Context, name string, run func(context.Context) (string, error)) bool {
		start := time.Now()
		detail, err := run(ctx)
		check := passed(name, "%s", detail)
		if err != nil {
			check = failed(name, err)
		}
		check.DurationMS = float64(time.Since(start)) / float64(time.Millisecond)
		report(check)
		return err == nil
	}
	if !step(ctx, "boot", t.create) {
		return
	}
	_ = step(ctx, "exec", t.startKeeper) && step(ctx, "fork", t.fork) && step(ctx, "isolation", t.checkIsolation) &&
		timings && step(ctx, "forks", t.timeForks) && step(ctx, "rewinds", t.timeRewinds)

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commandTimeout)
	defer cancel()
	step(ctx, "remove", t.remove)
}

func (t *selfTest) create(ctx context.Context) (string, error) {
	parent, err := t.client.Create(ctx, t.name, client.Config{Egress: "deny", TTL: selfTestTTL})
	t.sandboxes = append(t.sandboxes, parent)
	return "a Linux guest is up (only the first of its shape boots; later ones start from that)", err
}

func (t *selfTest) startKeeper(ctx context.Context) (string, error) {
	_, err := shell(ctx, t.sandboxes[0], keeperScript)
	return "a process holds state in memory", err
}

func (t *selfTest) fork(ctx context.Context) (string, error) {
	result, err := t.sandboxes[0].Fork(ctx, client.ForkOptions{Count: 2})
	if err != nil {
		return "", err
	}
	for _, child := range result.Sandboxes {
		t.sandboxes = append(t.sandboxes, child.Sandbox)
	}
	detail := fmt.Sprintf("two copies took commands after %.1fms, and the parent paused for %.1fms",
		result.DurationMS, result.PauseMS)
	if result.Warning != "" {
		detail += "; " + result.Warning
	}
	return detail, nil
}

func (t *selfTest) checkIsolation(ctx context.Context) (string, error) {
	names := make([]string, len(t.sandboxes))
	for i, s := range t.sandboxes {
		names[i] = s.Name()
	}
	swap := func(i int, word string) (string, error) { return shell(ctx, t.sandboxes[i], swapScript, "WORD="+word) }
	return "each copy has the parent's process and files, and its own writes and random numbers", isolated(names, swap)
}

// isolated has every copy write its own name, and then checks that each still has it.
func isolated(names []string, swap func(i int, word string) (string, error)) error {
	drawn := map[string]bool{}
	for round := range 2 {
		for i, name := range names {
			output, err := swap(i, name)
			if err != nil {
				return err
			}
			want := []string{"original", name}[round]
			words := strings.Fields(output)
			if len(words) != 3 || words[0] != want || words[1] != want {
				return fault.New(fault.GuestFailed, "%s should have %q in memory and in a file, and printed %q",
					name, want, output)
			}
			if drawn[words[2]] {
				return fault.New(fault.GuestFailed, "%s drew the same random numbers as another copy", name)
			}
			drawn[words[2]] = true
		}
	}
	return nil
}

const timedRounds = 9

func (t *selfTest) timeForks(ctx context.Context) (string, error) {
	var forks, pauses, commands []float64
	for range timedRounds {
		result, err := t.sandboxes[0].Fork(ctx, client.ForkOptions{})
		if err != nil {
			return "", err
		}
		child, start := result.Sandboxes[0].Sandbox, time.Now()
		_, err = shell(ctx, child, "true")
		forks, pauses = append(forks, result.DurationMS), append(pauses, result.PauseMS)
		commands = append(commands, types.Milliseconds(time.Since(start)))
		if err = errors.Join(err, child.Remove(ctx)); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%d forks took %s, paused the parent for %s, and ran a first command in %s",
		timedRounds, spread(forks), spread(pauses), spread(commands)), nil
}

func (t *selfTest) timeRewinds(ctx context.Context) (string, error) {
	s := t.sandboxes[0]
	if _, err := s.Checkpoint(ctx, client.CheckpointOptions{Wait: true}); err != nil {
		return "", err
	}
	var rewinds []float64
	for range timedRounds {
		start := time.Now()
		if _, err := s.Rewind(ctx, ""); err != nil {
			return "", err
		}
		rewinds = append(rewinds, types.Milliseconds(time.Since(start)))
	}
	return fmt.Sprintf("%d rewinds to a durable checkpoint took %s", timedRounds, spread(rewinds)), nil
}

func spread(ms []float64) string {
	slices.Sort(ms)
	return fmt.Sprintf("%.1fms (%.1f to %.1f)", ms[len(ms)/2], ms[0], ms[len(ms)-1])
}

func (t *selfTest) remove(ctx context.Context) (string, error) {
	var errs []error
	for _, s := range t.sandboxes {
		errs = append(errs, s.Remove(ctx))
	}
	return "the test's sandboxes are gone", errors.Join(errs...)
}

func shell(ctx context.Context, s *client.Sandbox, script string, env ...string) (string, error) {
	command, output := client.Shell(script), termtext.NewTail(1<<10)
	command.Env, command.Timeout, command.Stdout, command.Stderr = env, commandTimeout, output, output
	exit, err := s.Exec(ctx, command)
	if err == nil && exit.Code != 0 {
		err = fault.New(fault.GuestFailed, "a command in %s ended with status %d: %s", s.Name(), exit.Code, output)
	}
	return output.String(), err
}
