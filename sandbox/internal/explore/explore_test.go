package explore

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

func indexes(branches []*branch) (list []int) {
	for _, b := range branches {
		list = append(list, b.Outcome.Index)
	}
	return list
}

func TestRank(t *testing.T) {
	e := new(Exploration)
	scored := func(o types.Outcome) *branch {
		return &branch{e: e, progress: progress{Ran: true, Scored: true, Outcome: o}}
	}
	got := indexes(rank([]*branch{
		{e: e, progress: progress{Outcome: types.Outcome{Index: 1}}},
		scored(types.Outcome{Index: 2, DurationMS: 1}),
		scored(types.Outcome{Index: 3, Score: 1, DurationMS: 9}),
		scored(types.Outcome{Index: 4, Score: 1, DurationMS: 5}),
		scored(types.Outcome{Index: 5, Score: 2, DurationMS: 99}),
	}))
	if !slices.Equal(got, []int{5, 4, 3, 2, 1}) {
		t.Errorf("got %v", got)
	}

	branches := []*branch{
		scored(types.Outcome{Index: 1, Score: 9}),
		scored(types.Outcome{Index: 2, Score: 8, OK: true, Cause: ExecFailed}),
		{e: e, progress: progress{Ran: true, Outcome: types.Outcome{Index: 3, OK: true, Cause: ScorerFailed}}},
		scored(types.Outcome{Index: 4, Score: -7, OK: true}),
		scored(types.Outcome{Index: 5, Score: -2, OK: true}),
	}
	for want, options := range map[int]types.ExploreOptions{1: {}, 0: {RequireOK: true}, 5: {AnyScore: true}} {
		e.ExploreOptions = options
		if best := rank(branches)[0]; best.standing().CanWin != (want != 0) || want != 0 && best.Outcome.Index != want {
			t.Errorf("want %d to win, got %+v", want, best.Outcome)
		}
	}
}

func TestToKeep(t *testing.T) {
	branches := []*branch{
		{progress: progress{Outcome: types.Outcome{Index: 1, Name: "a"}}},
		{progress: progress{Outcome: types.Outcome{Index: 2, Name: "b", Label: "fix"}}},
		{progress: progress{Outcome: types.Outcome{Index: 3, Name: "c", Label: "1"}}},
	}
	for keep, want := range map[string][]int{"": {1}, "b": {2}, "fix": {2}, "2": {2}, "1": {3}, "4": {1, 2, 3}} {
		e := &Exploration{ExploreOptions: types.ExploreOptions{Keep: keep}, branches: branches}
		if got := indexes(e.toKeep(branches[0])); !slices.Equal(got, want) || (len(e.warnings) > 0) != (keep == "4") {
			t.Errorf("%q keeps %v, with the warnings %q", keep, got, e.warnings)
		}
	}
}

func TestFallbackTTLOutlastsTheLongestExploration(t *testing.T) {
	e := &Exploration{ExploreOptions: types.ExploreOptions{MaxConcurrency: 1}}
	e.branches = slices.Repeat(
		[]*branch{{Candidate: types.Candidate{Timeout: types.LongestTimeout}}},
		types.MaxChildren,
	)
	if got := time.Until(time.Now().Add(e.fallbackTTL())); got < 2*types.MaxChildren*types.LongestTimeout {
		t.Errorf("got %v", got)
	}
}

func TestParseScore(t *testing.T) {
	for output, want := range map[string]string{
		"3": "3", "log\r\n -0.5 \r\n\n": "-0.5", "10%\r1e2": "100", "": "error", "1\nwords": "error", "NaN": "error",
		"inf": "error",
	} {
		score, err := parseScore(output)
		got := fmt.Sprint(score)
		if err != nil {
			got = "error"
		}
		if got != want {
			t.Errorf("%q gives %s, want %s", output, got, want)
		}
	}
}

func FuzzParseScore(f *testing.F) {
	f.Add("log\n1.5\n")
	f.Add("1e999")
	f.Fuzz(func(t *testing.T, output string) {
		if score, _ := parseScore(output); math.IsNaN(score) || math.IsInf(score, 0) {
			t.Fatalf("got %v", score)
		}
	})
}
