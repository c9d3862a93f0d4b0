package sandbox

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
)

func TestExploreRefusesBadInputBeforeForking(t *testing.T) {
	ok := Candidate{Command: "true"}
	for name, c := range map[string]struct {
		candidates []Candidate
		options    ExploreOptions
	}{
		"an edit of nothing":   {[]Candidate{{Command: "true", Edits: []Edit{{Path: "a"}}}}, ExploreOptions{}},
		"no variant":           {nil, ExploreOptions{}},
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
	must(t, explore.Check(slices.Repeat([]Candidate{ok}, 256), ExploreOptions{}))
}

func TestTable(t *testing.T) {
	var result ExploreResult
	must(t, json.Unmarshal([]byte(`{"winner": "web-explore-624462", "branches": [
		{"index": 2, "name": "web-explore-624462", "variant": "npm test -- --babel", `+
		`"ok": true, "score": 1, "duration_ms": 1360.2},
		{"index": 1, "name": "web-explore-624461", "variant": "npm test", "duration_ms": 356}]}`), &result))
	want := `BRANCH                RESULT   TIME     VARIANT
 web-explore-624461   failed   356ms    npm test
*web-explore-624462   ok       1360ms   npm test -- --babel
`
	if got := result.Table(); got != want {
		t.Errorf("got\n%s", got)
	}
	result.Branches[0].Score, result.Branches[0].Variant = 2.5, "a\x1b[2J\tb\nc"
	if got := result.Table(); !strings.Contains(got, "SCORE") || !strings.Contains(got, "2.5") ||
		strings.Contains(got, "\x1b") ||
		strings.Count(got, "\n") != 3 {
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
		"name label variant ok score exit_code duration_ms output " +
			"stdout_tail stderr_tail files_changed error kept value": Outcome{},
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
