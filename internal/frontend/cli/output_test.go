package cli

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/frontend/doctor"
	"github.com/kosa8-vmm/kosa8/internal/frontend/tree"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func TestGuestTextCannotDriveTheTerminal(t *testing.T) {
	const hostile = "seen\x1b[2J\x1b]0;title\a\u009b\u202e\r\x7f\U000e0001"
	var out strings.Builder
	a := &app{Streams: Streams{Stdout: &out, Stderr: &out}}
	explored := &client.ExploreResult{ExploreResult: sandbox.ExploreResult{
		Branches: []client.Outcome{{Name: "b", Output: hostile, Error: hostile}},
	}}
	for name, show := range map[string]func(){
		"table": func() { out.WriteString(table{{hostile}}.String()) },
		"inspect": func() {
			out.WriteString(describe(client.Details{
				Info: client.Info{Reason: hostile, Image: hostile}, Console: hostile, Env: []string{hostile},
				Refusals: []sandbox.Refusal{{Target: hostile, Name: hostile}},
			}))
		},
		"explore": func() { out.WriteString(summary(&explored.ExploreResult) + troubles(&explored.ExploreResult)) },
		"diff":    func() { out.WriteString(a.changeList([]client.Change{{Path: hostile, Change: hostile}})) },
		"stat": func() {
			out.WriteString(a.statTable(client.Comparison{Files: []client.FileChange{{Path: hostile}}}))
		},
		"patch":   func() { out.WriteString(a.colouredPatch(hostile)) },
		"warning": func() { a.warn(hostile) },
		"error":   func() { a.conclude(context.Background(), new(cobra.Command), nil, errors.New(hostile)) },
		"doctor":  func() { (&doctorCommand{app: a}).add(doctor.Check{Detail: hostile + "\n" + hostile}) },
		"pull":    func() { a.transfers().update(client.Progress{ID: hostile, Stage: hostile}) },
		"json":    func() { _ = a.printJSON(hostile) },
	} {
		out.Reset()
		show()
		if text := out.String(); !strings.Contains(text, "seen") ||
			strings.ContainsAny(text, "\x1b\a\u009b\u202e\r\x7f\U000e0001") {
			t.Errorf("%s shows %q", name, text)
		}
	}

	out.Reset()
	var decoded string
	if err := errors.Join(a.printJSON(hostile), json.Unmarshal([]byte(out.String()), &decoded)); err != nil ||
		decoded != hostile {
		t.Errorf("JSON comes back as %q, %v", decoded, err)
	}
}

func TestTree(t *testing.T) {
	var text string
	tree.Walk([]client.Info{
		{
			Name: "web",
		},
		{Name: "a", Parent: "web"},
		{Name: "db"},
		{Name: "b", Parent: "web"},
		{Name: "a1", Parent: "a"},
		{Name: "orphan", Parent: "gone"},
	}, func(prefix string, info client.Info) { text += prefix + info.Name + "\n" })
	if want := "web\n├─ a\n│  └─ a1\n└─ b\ndb\norphan\n"; text != want {
		t.Errorf("got\n%swant\n%s", text, want)
	}
}

func TestInspectShowsNoValuesFromTheEnvironment(t *testing.T) {
	if text := describe(
		client.Details{Env: []string{"TOKEN=hunter2"}},
	); !strings.Contains(text, "TOKEN") ||
		strings.Contains(text, "hunter2") {
		t.Error(text)
	}
}
