//go:build vm && linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

func wantCause(t *testing.T, result *ExploreResult, o Outcome, cause, words string) {
	t.Helper()
	table := result.Table()
	_, note, _ := strings.Cut(table, "!"+o.Name+": ")
	note, _, _ = strings.Cut(note, "\n")
	if o.Cause != cause || !strings.Contains(o.Error+o.Warning, words) || !strings.Contains(note, words) ||
		cause != "" && !strings.Contains(table, strings.ReplaceAll("("+cause+")", "_", " ")) {
		t.Errorf("got %+v, want the cause %q and the words %q", o, cause, words)
	}
}

func TestVMABranchThatCameToHarmCannotWin(t *testing.T) {
	s := create(t, "web", Config{})
	startCounter(t, s)
	sh(t, s, "count 5")
	const hog = `tail /dev/zero`
	result, outcomes := runExplore(t, s, []Candidate{
		{Command: "reboot -f"},
		{Command: "sleep 1; echo ok"},
		{Func: func(ctx context.Context, branch *Sandbox) (any, error) {
			_, err := branch.Exec(ctx, Shell("reboot -f"))
			return nil, errors.Join(err, errorOf(branch.Exec(ctx, Shell("true")))) // which starts it again
		}},
		{Command: hog, Timeout: 5 * time.Minute},
		{Command: "true", Files: []File{{Path: "/proc/no/such/place"}}},
	}, ExploreOptions{Promote: true, Score: func(_ context.Context, _ *Sandbox, o Outcome) (float64, error) {
		return map[int]float64{1: 9, 2: 1, 3: 9}[o.Index], nil
	}})
	wantWinner(t, result, 2)
	wantCause(t, result, outcomes[0], "container_lost", "main container ended")
	wantCause(t, result, outcomes[2], "container_lost", "main container ended")
	wantCause(t, result, outcomes[3], "out_of_memory", "ran out of memory")
	wantCause(t, result, outcomes[4], "not_started", "/proc/no/such/place")
	if outcomes[0].OK || outcomes[2].OK {
		t.Errorf("got %+v", outcomes)
	}
	expect(t, s, "count 0", "5")
	if list := get(s.Checkpoints())(t); len(list) != 1 || list[0].ID != result.Checkpoint || !list[0].Automatic {
		t.Errorf("the promotion names %q, of %+v", result.Checkpoint, list)
	}
}

func TestVMARestartOfTheMainContainerIsNeverSilent(t *testing.T) {
	s := create(t, "web", Config{})
	for _, detach := range []bool{false, true} {
		if exit, _ := try(t, s, "reboot -f"); !strings.Contains(exit.Warning, endedWarning) {
			t.Errorf("the reboot gave %+v", exit)
		}
		get(s.Stat(t.Context(), "/bin"))(t) // which starts it, and has nobody to tell
		if exit := get(
			s.Exec(t.Context(), Command{Args: []string{"true"}, Detach: detach}),
		)(
			t,
		); exit.Warning != restartedWarning {
			t.Errorf("the next command gave %+v", exit)
		}
		if exit, _ := try(t, s, "false"); exit.Warning != "" {
			t.Errorf("the one after gave %+v", exit)
		}
	}
	// An earlier loss is no branch's own.
	try(t, s, "reboot -f")
	result, _ := runExplore(t, s, commands("false", "true"), ExploreOptions{})
	wantWinner(t, result, 2)
}

// A command whose output nobody reads is not cleaned up until after its container has been started again.
func TestVMACommandThatOutlastsItsContainerLeavesTheNextAlone(t *testing.T) {
	s := create(t, "web", Config{})
	slow := get(s.Spawn(t.Context(), Shell("yes")))(t)
	sh(t, s, `written() { grep wchar /proc/$(pidof yes)/io; }
		until was=$(written) && sleep 0.5 && [ "$was" = "$(written)" ]; do :; done`)
	try(t, s, "reboot -f")
	try(t, s, "true")
	get(slow.Wait())(t)
	// Two at once take both of the new container's spare cgroups.
	sh(t, s, "sleep 1000 >/dev/null 2>&1 &")
	expect(t, s, "echo ok", "ok")
}

func TestVMExploreWarnsOfWhatTheRankingHides(t *testing.T) {
	s := create(t, "web", Config{})
	candidates := []Candidate{
		{Func: func(context.Context, *Sandbox) (any, error) { return nil, errors.New("no good") }},
		{Func: func(ctx context.Context, branch *Sandbox) (any, error) { return branch.Exec(ctx, Shell("exit 3")) }},
		{Command: "true"},
		{Command: "true"},
	}
	options := ExploreOptions{Score: func(_ context.Context, _ *Sandbox, o Outcome) (float64, error) {
		return []float64{9, 8, -1}[o.Index-1], nil // and it panics for the last
	}}
	result, outcomes := runExplore(t, s, candidates, options)
	wantWinner(t, result, 1)
	wantCause(t, result, outcomes[0], "", "although it failed: no good")
	wantCause(t, result, outcomes[1], "exec_failed", "exited with 3")
	wantCause(t, result, outcomes[3], "scorer_failed", "out of range")
	if len(result.Warnings) != 2 || !strings.Contains(outcomes[3].Traceback, "verdict_vm_test.go") {
		t.Errorf("the warnings are %q, and the traceback is %q", result.Warnings, outcomes[3].Traceback)
	}
	options.AnyScore = true
	result, _ = runExplore(t, s, candidates, options)
	wantWinner(t, result, 3)
}

func TestVMWideExploreSoak(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	count := soakCount(5, 256)
	startCounter(t, s)
	sh(t, s, "count 1000")
	var candidates []Candidate
	for i := range count {
		candidates = append(candidates, Candidate{Command: fmt.Sprintf("count %d >score; read n <score; echo $n", i)})
	}
	start := time.Now()
	result := get(s.Explore(t.Context(), candidates,
		ExploreOptions{MaxConcurrency: 4, ScoreCommand: "read n <score; echo $n", Promote: true}))(t)
	for place, o := range result.Branches {
		if want := 1000 + count - 1 - place; !o.OK || o.Score != float64(want) || o.StdoutTail != fmt.Sprintln(want) {
			t.Errorf("in place %d: %+v", place, o)
		}
	}
	t.Logf("%d branches, forked in %.0fms and done in %v, with the warnings %q",
		len(result.Branches), result.ForkMS, time.Since(start), result.Warnings)
	wantWinner(t, result, count)
	wantNames(t, m, "web")
	expect(t, s, "count 0", fmt.Sprint(1000+count-1))
}
