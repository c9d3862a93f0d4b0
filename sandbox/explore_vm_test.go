//go:build vm

package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func commands(scripts ...string) (candidates []Candidate) {
	for _, script := range scripts {
		candidates = append(candidates, Candidate{Command: script})
	}
	return candidates
}

// explore returns the result, and its outcomes in the candidates' order.
func runExplore(t *testing.T, s *Sandbox, candidates []Candidate, options ExploreOptions) (*ExploreResult, []Outcome) {
	t.Helper()
	result := get(s.Explore(t.Context(), candidates, options))(t)
	outcomes := make([]Outcome, len(candidates))
	for _, o := range result.Branches {
		outcomes[o.Index-1] = o
	}
	t.Logf("forked in %vms, with the warnings %q\n%s", result.ForkMS, result.Warnings, result.Table())
	return result, outcomes
}

func wantWinner(t *testing.T, result *ExploreResult, index int) *Outcome {
	t.Helper()
	best := result.Best()
	if best == nil || best.Index != index || best != &result.Branches[0] {
		t.Fatalf("want variant %d to win, and come first: %+v", index, result.Branches)
	}
	return best
}

func TestVMExploreKeepsTheFastestByItsOwnTime(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	startCounter(t, s)
	sh(t, s, "count 100")
	var events []string
	// One at a time, so the slow success ends first, and the fast one has waited longest.
	result, outcomes := runExplore(
		t,
		s,
		commands("count 1; sleep 2", "count 2; echo oops >&2; exit 3", "count 3"),
		ExploreOptions{
			MaxConcurrency: 1,
			Events: func(e ExploreEvent) {
				events = append(events, fmt.Sprint(e.Kind, e.Index))
				if list := m.List(); e.Kind == "finished" && e.Index == 1 &&
					(len(list) != 4 || list[2].State != Paused || list[3].State != Paused) {
					t.Errorf("the waiting branches are not paused: %+v", list)
				}
			},
		},
	)
	winner := wantWinner(t, result, 3)
	for i, o := range outcomes {
		if o.StdoutTail != fmt.Sprintln(101+i) || o.Kept != (i == 2) || !strings.HasPrefix(o.Name, "web-explore-") {
			t.Errorf("got %+v", o)
		}
	}
	if o := outcomes[1]; o.OK || o.Score != 0 || *o.ExitCode != 3 || o.StderrTail != "oops\n" ||
		!strings.Contains(o.Output, "102\n") ||
		o.Error != "" {
		t.Errorf("got %+v", o)
	}
	if got := strings.Join(events, " "); got != "forked0 started1 finished1 started2 finished2 started3 finished3" {
		t.Errorf("the events were %s", got)
	}
	wantNames(t, m, "web", winner.Name)
	expect(t, s, "count 0", "100")
	must(t, s.Remove(t.Context()))
	expect(t, winner.Sandbox, "count 0", "103")
	if r := inner(winner.Sandbox).record(); r.Provisional || !r.Expires.IsZero() {
		t.Errorf("the winner is not independent: %+v", r)
	}
}

func TestVMExploreRunsAllAtOnce(t *testing.T) {
	s := create(t, "web", Config{})
	arrived := make(chan bool)
	result, outcomes := runExplore(t, s, []Candidate{
		{Func: func(context.Context, *Sandbox) (any, error) { return <-arrived, nil }},
		{Func: func(context.Context, *Sandbox) (any, error) { arrived <- true; return nil, errors.New("no good") }},
		{Func: func(context.Context, *Sandbox) (any, error) { panic("a bug") }},
		{
			Func:    func(context.Context, *Sandbox) (any, error) { <-t.Context().Done(); return nil, nil },
			Timeout: time.Millisecond,
		},
	}, ExploreOptions{})
	if o := wantWinner(t, result, 1); o.Value != true || o.ExitCode != nil {
		t.Errorf("got %+v", o)
	}
	for i, want := range []string{"", "no good", "panic: a bug", "timed out after 1ms"} {
		if o := outcomes[i]; o.Error != want || o.OK != (i == 0) || o.TimedOut != (i == 3) {
			t.Errorf("got %+v, want the error %q", o, want)
		}
	}
}

func TestVMExploreWithNoWinner(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	result, outcomes := runExplore(t, s, []Candidate{
		{Command: `awk 'BEGIN { for (i = 0; i < 3000; i++) printf "€" }'; exit 1`},
		{Command: "sleep 100", Timeout: 100 * time.Millisecond},
		{Command: "true", Files: []File{{Path: "/proc/no/such/place"}}},
	}, ExploreOptions{})
	if result.Winner != nil || result.Branches[2].Index != 3 {
		t.Errorf("got %+v", result)
	}
	if tail := outcomes[0].StdoutTail; len(tail) != 4095 || !utf8.ValidString(tail) {
		t.Errorf("the tail has %d bytes", len(tail))
	}
	if o := outcomes[1]; !o.TimedOut || *o.ExitCode != 124 || o.Error == "" {
		t.Errorf("got %+v", o)
	}
	if o := outcomes[2]; o.OK || o.ExitCode != nil || !strings.Contains(o.Error, "/proc/no/such/place") {
		t.Errorf("got %+v", o)
	}
	wantNames(t, m, "web")
}

func TestVMExploreScoreCommand(t *testing.T) {
	s := create(t, "web", Config{})
	result, outcomes := runExplore(t, s, []Candidate{
		{Command: "echo $N >score"},
		{Command: "echo $N >score", Env: []string{"N=9.5"}},
		{Command: "echo words >score"},
		{Command: "echo 99 >score; false"},
	}, ExploreOptions{ScoreCommand: "echo noise; cat /tmp/score", Env: []string{"N=2"}, Dir: "/tmp"})
	wantWinner(t, result, 2)
	for i, want := range []float64{2, 9.5, 0, 0} {
		if o := outcomes[i]; o.Score != want || strings.Contains(o.Error, `"words"`) != (i == 2) {
			t.Errorf("got %+v, want the score %v", o, want)
		}
	}
}

// This is the best-of-three code fix: a failing test, three patches, and one that is right.
func TestVMExploreFixesCode(t *testing.T) {
	ctx, project, logs := t.Context(), t.TempDir(), t.TempDir()
	for name, text := range map[string]string{"add.sh": "echo $(($1 - $2))\n", ".gitignore": "*.log\n"} {
		must(t, os.WriteFile(filepath.Join(project, name), []byte(text), 0o644))
	}
	s := create(t, "web", Config{Copy: []Copy{{Dir: project}}})
	sh(t, s, "echo the parent made this >earlier")
	const test = `seq 2000; touch a.log; test $(sh add.sh 2 3) = 5`
	fix := func(operator string) []File {
		return []File{{Path: "add.sh", Data: []byte("echo $(($1 " + operator + " $2))\n")}}
	}
	result, outcomes := runExplore(t, s, []Candidate{
		{Label: "times", Command: test, Files: fix("*")},
		{Label: "litter", Command: "seq 300 | xargs touch; " + test},
		{Label: "plus", Func: func(ctx context.Context, branch *Sandbox) (any, error) {
			if err := branch.WriteFile(ctx, "add.sh", bytes.NewReader(fix("+")[0].Data), 0); err != nil {
				return nil, err
			}
			return branch.Exec(ctx, Shell(test))
		}},
	}, ExploreOptions{
		Score: func(ctx context.Context, branch *Sandbox, o Outcome) (float64, error) {
			if o.Label == "litter" {
				return 100, errors.New("too untidy")
			}
			exit, err := branch.Exec(ctx, Shell("touch scored; "+test))
			return float64(1 - exit.Code), err
		},
		Log: func(branch, stream string) (io.WriteCloser, error) {
			return os.Create(filepath.Join(logs, branch+"."+stream))
		},
	})
	winner := wantWinner(t, result, 3)
	if want := []Change{
		{Path: "add.sh", Change: "modified"},
		{Path: "a.log", Change: "added", Ignored: true},
	}; !slices.Equal(winner.FilesChanged, want) ||
		winner.FilesTruncated {
		t.Errorf("the winner changed %v", winner.FilesChanged)
	}
	if o := outcomes[1]; o.Score != 0 || o.Error != "score: too untidy" || !o.FilesTruncated ||
		len(o.FilesChanged) != 200 {
		t.Errorf("got the score %v, the error %q and %d files", o.Score, o.Error, len(o.FilesChanged))
	}
	loser := filepath.Join(logs, outcomes[0].Name)
	if output := get(os.ReadFile(loser + ".stdout"))(t); bytes.Count(output, []byte("\n")) != 2000 {
		t.Errorf("the loser's log has %d bytes", len(output))
	}
	if patch := get(os.ReadFile(loser + ".patch"))(t); !bytes.Contains(patch, []byte("+echo $(($1 * $2))")) {
		t.Errorf("the loser's patch is %s", patch)
	}
	get(winner.Sandbox.Apply(ctx, project, ApplyOptions{}))(t)
	if got := get(os.ReadFile(filepath.Join(project, "add.sh")))(t); !bytes.Equal(got, fix("+")[0].Data) {
		t.Errorf("the host has %q", got)
	}
}

func TestVMExploreInAnImage(t *testing.T) {
	s := create(t, "web", Config{})
	serve(t, s, "served")
	sh(t, s, "touch /installed")
	result, _ := runExplore(t, s,
		commands("test -e /installed", "wget -qO- http://127.0.0.1:8080/ && cp index.html copy && echo 4 >/score"),
		ExploreOptions{Image: builtinRef, ScoreCommand: "cat /score"})
	winner := wantWinner(t, result, 2)
	if winner.StdoutTail != "served" || winner.Score != 4 || result.Branches[1].OK ||
		!slices.Contains(winner.FilesChanged, Change{Path: "copy", Change: "added"}) {
		t.Errorf("got %+v", result.Branches)
	}
	expect(t, winner.Sandbox, "cat copy", "served")
}

func TestVMExploreKeep(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	candidates := []Candidate{{Command: "true"}, {Command: "false", Label: "loser"}}
	_, outcomes := runExplore(t, s, candidates, ExploreOptions{Keep: "loser", TTL: time.Hour})
	wantNames(t, m, "web", outcomes[1].Name)
	if left := time.Until(outcomes[1].Sandbox.Info().Expires); left < 50*time.Minute || left > time.Hour {
		t.Errorf("it has %v left", left)
	}
	must(t, outcomes[1].Sandbox.Remove(t.Context()))

	result, outcomes := runExplore(t, s, candidates, ExploreOptions{Keep: "typo"})
	wantNames(t, m, "web", outcomes[0].Name, outcomes[1].Name)
	if !strings.Contains(strings.Join(result.Warnings, ""), outcomes[0].Name+", "+outcomes[1].Name) {
		t.Errorf("the warnings are %q", result.Warnings)
	}
}

func TestVMExploreFirstSuccess(t *testing.T) {
	s := create(t, "web", Config{})
	result, outcomes := runExplore(t, s, commands("sleep 1000", "true", "touch ran"),
		ExploreOptions{FirstSuccess: true, MaxConcurrency: 2, KeepAll: true})
	wantWinner(t, result, 2)
	if outcomes[0].Error != types.ErrSuperseded.Error() || outcomes[2].Error != types.ErrSuperseded.Error() {
		t.Errorf("got %+v", outcomes)
	}
	expect(t, outcomes[0].Sandbox, "ps | grep -c 'sleep 100[0]' || true", "0")
	must(t, outcomes[2].Sandbox.Resume(t.Context()))
	expect(t, outcomes[2].Sandbox, "ls", "")
}

func TestVMExplorePromote(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{Ports: []Port{{Guest: 8080}}})
	port := s.Info().Ports[0].Host
	serve(t, s, "old")
	result, _ := runExplore(t, s, commands("false", "echo -n new >index.html"), ExploreOptions{Promote: true})
	if winner := wantWinner(t, result, 2); !result.Promoted || winner.Name != "web" || winner.Sandbox != s {
		t.Errorf("got %+v", result)
	}
	wantNames(t, m, "web")
	wantPage(t, port, "new")
	expect(t, s, "head -1 /run/kosa8/identity", "name=web")
	get(s.Rewind(ctx, promotionLabel))(t)
	wantPage(t, port, "old")
}

func TestVMExploreCanceledLeavesNoBranch(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := s.Explore(ctx, []Candidate{
		{Command: "sleep 1000"},
		{Command: "true"},
		{Func: func(_ context.Context, branch *Sandbox) (any, error) {
			if r := inner(branch).record(); r.Expires.IsZero() || !r.Provisional {
				t.Errorf("a branch has no fallbackTTL: %+v", r)
			}
			cancel()
			<-t.Context().Done() // as a client that has died
			return nil, nil
		}},
		{Command: "true"},
	}, ExploreOptions{MaxConcurrency: 2, KeepAll: true})
	wantCode(t, err, fault.Canceled)
	wantNames(t, m, "web")
	sh(t, s, "true")
	removeAll(m)
	wantNothing(t, m)
}
