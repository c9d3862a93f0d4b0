//go:build vm

package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
)

func byIndex(result *client.ExploreResult) []client.Outcome {
	return slices.SortedFunc(slices.Values(result.Branches), func(a, b client.Outcome) int { return a.Index - b.Index })
}

func (f *fixture) testExplore(t *testing.T) {
	type fix struct{ lines int }
	logs, events := map[string]*transcript{}, map[string]int{}
	result := get(f.web.Explore(t.Context(), []client.Candidate{
		{
			Label:   "shell",
			Command: "cat note; echo $A $B >&2",
			Env:     []string{"B=2"},
			Files:   []client.File{{Path: "note", Data: []byte("given\n")}},
		},
		{Label: "function", Func: func(ctx context.Context, branch *client.Sandbox) (any, error) {
			return fix{5}, branch.WriteFile(ctx, "src/fix.txt", strings.NewReader("fixed\n"), 0)
		}},
	}, client.ExploreOptions{
		Env: []string{"A=1"}, TTL: time.Minute * 20,
		Score: func(ctx context.Context, branch *client.Sandbox, outcome client.Outcome) (float64, error) {
			if value, ok := outcome.Value.(fix); ok {
				return float64(value.lines), second(branch.Stat(ctx, "src/fix.txt"))
			}
			return 1, nil
		},
		Events: func(event client.ExploreEvent) { events[event.Kind]++ },
		Log: func(branch, stream string) (io.WriteCloser, error) {
			name := branch[len(branch)-1:] + "." + stream
			if logs[name] = new(transcript); name == "1.patch" {
				return nil, errBroken
			}
			return logs[name], nil
		},
	}))(t)

	best, shell := result.Branches[0], result.Branches[1]
	if best.Label != "function" || best.Score != 5 || best.Value != (fix{5}) || best.ExitCode != nil ||
		!slices.Contains(best.FilesChanged, client.Change{Path: "src/fix.txt", Change: "added"}) {
		t.Errorf("the best outcome is %+v", best)
	}
	if !shell.OK || shell.Score != 1 || shell.StdoutTail != "given\n" || shell.Value != nil || shell.Kept {
		t.Errorf("the other outcome is %+v", shell)
	}
	if fmt.Sprint(events) != "map[finished:2 forked:1 scoring:2 started:2]" {
		t.Errorf("the events were %v", events)
	}
	for name, want := range map[string]string{"1.stdout": "given\n", "1.stderr": "1 2\n", "2.patch": "+fixed\n"} {
		if log := logs[name]; log == nil || !log.closed || !strings.Contains(log.String(), want) {
			t.Errorf("the log %s is %q", name, log)
		}
	}
	if !strings.Contains(fmt.Sprint(result.Warnings), "incomplete: "+errBroken.Error()) {
		t.Errorf("the warnings are %q", result.Warnings)
	}
	f.expectSandboxes(t, "web", best.Name)
	if expires := get(
		result.Sandbox.Info(t.Context()),
	)(
		t,
	).Expires; expires.IsZero() ||
		time.Until(expires) > 20*time.Minute {
		t.Errorf("the winner expires at %v", expires)
	}
	expect(t, result.Sandbox, "cat src/fix.txt", "fixed")
	must(t, result.Sandbox.Remove(t.Context()))
}

func (f *fixture) testExploreFailures(t *testing.T) {
	refused(t, second(f.web.Explore(t.Context(), nil, client.ExploreOptions{})), "invalid_argument", "from 1")
	abandoned := make(chan struct{})
	result := get(f.web.Explore(t.Context(), []client.Candidate{
		{Timeout: time.Second, Func: func(ctx context.Context, _ *client.Sandbox) (any, error) {
			<-ctx.Done()
			close(abandoned)
			return nil, nil
		}},
		{Func: func(context.Context, *client.Sandbox) (any, error) {
			<-abandoned
			panic("oops")
		}},
		{Func: func(context.Context, *client.Sandbox) (any, error) { return nil, errors.New("") }},
	}, client.ExploreOptions{Score: func(
		_ context.Context, _ *client.Sandbox, outcome client.Outcome,
	) (float64, error) {
		return map[int]float64{3: math.NaN()}[outcome.Index], nil
	}}))(t)
	for i, want := range []string{
		"timed out after 1s", "panic: oops", "the function failed; score: NaN is not a finite number",
	} {
		if outcome := byIndex(result)[i]; outcome.OK || !strings.HasPrefix(outcome.Error, want) {
			t.Errorf("got %+v, want the error %q", outcome, want)
		}
	}
	if result.Winner != nil || result.Sandbox != nil {
		t.Errorf("there is a winner:\n%s", result.Table())
	}
}

// exploreForEver calls running once a command and a function are both under way.
func exploreForEver(ctx context.Context, s *client.Sandbox, running func()) error {
	output := new(transcript)
	return second(s.Explore(ctx, []client.Candidate{
		{Command: "echo started; exec sleep 1000"},
		{Func: func(ctx context.Context, _ *client.Sandbox) (any, error) {
			for output.String() == "" && ctx.Err() == nil {
				time.Sleep(10 * time.Millisecond)
			}
			running()
			<-ctx.Done()
			return nil, nil
		}},
	}, client.ExploreOptions{
		KeepAll: true, Timeout: time.Hour, Log: func(string, string) (io.WriteCloser, error) { return output, nil },
	}))
}

func (f *fixture) testCanceledExplore(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	refused(t, exploreForEver(ctx, f.web, cancel), "canceled", "")
}

func init() {
	roles["explore"] = func(args []string) error {
		c, err := client.New(client.Options{Home: args[0], NoStart: true})
		if err != nil {
			return err
		}
		return exploreForEver(context.Background(), c.Sandbox("web"), func() { fmt.Println("running") })
	}
}

func (f *fixture) testKilledClient(t *testing.T) {
	var output transcript
	victim := exec.CommandContext(t.Context(), get(os.Executable())(t), "explore", f.options.Home)
	victim.Stdout, victim.Stderr = &output, &output
	must(t, victim.Start())
	output.await(t, "\n")
	if names := f.names(t); output.String() != "running\n" || len(names) != 3 {
		t.Fatalf("the client said %q, and the sandboxes are %q", &output, names)
	}
	must(t, victim.Process.Kill())
	_ = victim.Wait()
	eventually(t, "the branches are gone", func() bool { return len(f.names(t)) == 1 })
	expect(t, f.web, "echo alive", "alive")
}
