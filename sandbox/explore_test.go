package sandbox

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestExploreRefusesBadInputBeforeForking(t *testing.T) {
	ok := Candidate{Command: "true"}
	for name, c := range map[string]struct {
		candidates []Candidate
		options    ExploreOptions
	}{
		"one variant":          {[]Candidate{ok}, ExploreOptions{}},
		"257 variants":         {slices.Repeat([]Candidate{ok}, 257), ExploreOptions{}},
		"a blank command":      {[]Candidate{ok, {Command: " "}}, ExploreOptions{}},
		"a file with no path":  {[]Candidate{ok, {Command: "true", Files: []File{{}}}}, ExploreOptions{}},
		"a bad environment":    {[]Candidate{ok, ok}, ExploreOptions{Env: []string{"A"}}},
		"a negative timeout":   {[]Candidate{ok, ok}, ExploreOptions{Timeout: -1}},
		"negative concurrency": {[]Candidate{ok, ok}, ExploreOptions{MaxConcurrency: -1}},
	} {
		t.Run(name, func(t *testing.T) {
			wantCode(t, errorOf(new(sandbox).Explore(t.Context(), c.candidates, c.options)), fault.Invalid)
		})
	}
	must(t, checkExplore(slices.Repeat([]Candidate{ok}, 256), ExploreOptions{}))
}

func indexes(branches []*branch) (list []int) {
	for _, b := range branches {
		list = append(list, b.outcome.Index)
	}
	return list
}

func TestRank(t *testing.T) {
	got := indexes(rank([]*branch{
		{outcome: Outcome{Index: 1}},
		{ran: true, outcome: Outcome{Index: 2, DurationMS: 1}},
		{ran: true, outcome: Outcome{Index: 3, Score: 1, DurationMS: 9}},
		{ran: true, outcome: Outcome{Index: 4, Score: 1, DurationMS: 5}},
		{ran: true, outcome: Outcome{Index: 5, Score: 2, DurationMS: 99}},
	}))
	if !slices.Equal(got, []int{5, 4, 3, 2, 1}) {
		t.Errorf("got %v", got)
	}
}

func TestToKeep(t *testing.T) {
	branches := []*branch{
		{outcome: Outcome{Index: 1, Name: "a"}},
		{outcome: Outcome{Index: 2, Name: "b", Label: "fix"}},
		{outcome: Outcome{Index: 3, Name: "c", Label: "1"}},
	}
	for keep, want := range map[string][]int{"": {1}, "b": {2}, "fix": {2}, "2": {2}, "1": {3}, "4": {1, 2, 3}} {
		e := &exploration{ExploreOptions: ExploreOptions{Keep: keep}, branches: branches}
		if got := indexes(e.toKeep(branches[0])); !slices.Equal(got, want) || (len(e.warnings) > 0) != (keep == "4") {
			t.Errorf("%q keeps %v, with the warnings %q", keep, got, e.warnings)
		}
	}
}

func TestBackstopOutlastsTheLongestExploration(t *testing.T) {
	e := &exploration{ExploreOptions: ExploreOptions{MaxConcurrency: 1}}
	e.branches = slices.Repeat([]*branch{{Candidate: Candidate{Timeout: longestTimeout}}}, maxChildren)
	if got := time.Until(deadline(e.backstop(), time.Time{})); got < 2*maxChildren*longestTimeout {
		t.Errorf("got %v", got)
	}
}

func TestTable(t *testing.T) {
	var result ExploreResult
	must(t, json.Unmarshal([]byte(`{"winner": "web-explore-624462", "branches": [
		{"index": 2, "name": "web-explore-624462", "variant": "npm test -- --babel", "ok": true, "score": 1, "duration_ms": 1360.2},
		{"index": 1, "name": "web-explore-624461", "variant": "npm test", "duration_ms": 356}]}`), &result))
	want := `BRANCH                RESULT   TIME     VARIANT
 web-explore-624461   failed   356ms    npm test
*web-explore-624462   ok       1360ms   npm test -- --babel
`
	if got := result.Table(); got != want {
		t.Errorf("got\n%s", got)
	}
	result.Branches[0].Score, result.Branches[0].Variant = 2.5, "a\x1b[2J\tb\nc"
	if got := result.Table(); !strings.Contains(got, "SCORE") || !strings.Contains(got, "2.5") || strings.Contains(got, "\x1b") || strings.Count(got, "\n") != 3 {
		t.Errorf("got %q", got)
	}
}

func TestResultsHaveTheDocumentedKeys(t *testing.T) {
	for keys, value := range map[string]any{
		"name state parent":                     Info{},
		"id image state":                        Container{},
		"parent pause_ms duration_ms sandboxes": ForkResult{},
		"name ip":                               Child{},
		"parent fork_ms winner branches":        ExploreResult{},
		"path change":                           Change{},
		"id label created durable":              Checkpoint{},
		"name label variant ok score exit_code duration_ms output stdout_tail stderr_tail files_changed error kept value": Outcome{},
	} {
		var object map[string]any
		must(t, json.Unmarshal(get(json.Marshal(value))(t), &object))
		for key := range strings.FieldsSeq(keys) {
			if _, ok := object[key]; !ok {
				t.Errorf("%T lacks %s", value, key)
			}
		}
	}
}

func TestParseScore(t *testing.T) {
	for output, want := range map[string]string{
		"3": "3", "log\r\n -0.5 \r\n\n": "-0.5", "10%\r1e2": "100", "": "error", "1\nwords": "error", "NaN": "error", "inf": "error",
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
