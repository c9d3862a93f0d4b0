//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
)

// The Python and TypeScript suites hold their SDKs to the same file.
func TestSDKBadInputHasOneCodeThroughEveryFrontEnd(t *testing.T) {
	name, dir, ctx := newSandbox(t), t.TempDir(), t.Context()
	text, err := os.ReadFile(filepath.Join(checkout, "sdk", "testdata", "bad-input.json"))
	if err != nil {
		t.Fatal(err)
	}
	var cases []struct {
		Call, Code string
		Argument   any
	}
	if err := json.Unmarshal(
		[]byte(strings.NewReplacer("$SANDBOX", name, "$DIR", dir).Replace(string(text))),
		&cases,
	); err != nil ||
		len(cases) == 0 {
		t.Fatal("no cases: ", err)
	}
	c, err := client.New(client.Options{Home: daemonHome(t), NoStart: true})
	if err != nil {
		t.Fatal(err)
	}
	box, agent := c.Sandbox(name), newMCPAgent(t, "--allow-dir", dir)
	create := func(name string, config client.Config) func() error {
		return func() error { return errorOf(c.Create(ctx, name, config)) }
	}

	for _, bad := range cases {
		s := fmt.Sprint(bad.Argument)
		number, _ := bad.Argument.(float64)
		n, count := int(number), max(int(number), 0)
		way := map[string]struct {
			cli       []string
			tool      string
			arguments object
			client    func() error
		}{
			"create": {[]string{"sandbox", "create", s}, "create", object{"name": s}, create(s, client.Config{})},
			"create-cpus": {
				[]string{"sandbox", "create", name + "x", "--cpus", s}, "create", object{"cpus": n},
				create("", client.Config{CPUs: n}),
			},
			"create-egress": {
				[]string{"sandbox", "create", name + "x", "--egress", s}, "create", object{"egress": s},
				create("", client.Config{Egress: s}),
			},
			"create-image": {
				[]string{"sandbox", "create", name + "x", "--image", s}, "create", object{"image": s},
				create("", client.Config{Image: s}),
			},
			"create-copy": {[]string{"sandbox", "create", name + "x", "--copy", s}, "create", object{"copy": s},
				create("", client.Config{Copy: []client.Copy{{Dir: s}}})},
			"restore": {[]string{"snapshot", "restore", s, name + "x"}, "create", object{"snapshot": s},
				func() error { return errorOf(c.Restore(ctx, s, "", client.RestoreOptions{})) }},
			"remove": {[]string{"sandbox", "rm", s}, "delete", object{"name": s},
				func() error { return c.Sandbox(s).Remove(ctx) }},
			"exec-timeout": {[]string{"sandbox", "exec", "--timeout", s + "s", name, "true"}, "exec",
				object{"name": name, "command": "true", "timeout_seconds": n},
				func() error {
					return errorOf(box.Exec(ctx, client.Command{
						Args: []string{"true"}, Timeout: time.Duration(n) * time.Second,
					}))
				}},
			// The command line has no read, and its cp also takes folders.
			"read": {nil, "read_file", object{"name": name, "path": s},
				func() error { return box.ReadFile(ctx, s, io.Discard) }},
			"fork": {[]string{"fork", name, "-n", s}, "fork", object{"name": name, "count": n},
				func() error { return errorOf(box.Fork(ctx, client.ForkOptions{Count: n})) }},
			"explore": {append([]string{"explore", name}, slices.Repeat([]string{"--variant=true"}, count)...),
				"explore", object{"name": name, "variants": slices.Repeat([]object{{"command": "true"}}, count)},
				func() error {
					return errorOf(box.Explore(
						ctx, slices.Repeat([]client.Candidate{{Command: "true"}}, count), client.ExploreOptions{},
					))
				}},
			"rewind": {[]string{"rewind", name, "--to", s}, "rewind", object{"name": name, "to": s},
				func() error { return errorOf(box.Rewind(ctx, s)) }},
			"snapshot": {[]string{"snapshot", "create", name, s}, "snapshot", object{"name": name, "snapshot": s},
				func() error { return errorOf(box.Snapshot(ctx, s)) }},
			"publish": {[]string{"sandbox", "port", name, s}, "port", object{"name": name, "guest_port": n},
				func() error { return errorOf(box.Publish(ctx, client.Port{Guest: n})) }},
		}[bad.Call]

		expect := func(frontEnd string, answer []byte) {
			var failure struct{ Error client.Error }
			if json.Unmarshal(answer, &failure) != nil || failure.Error.Code != bad.Code {
				t.Errorf("%s %q through %s: got %s, want %s", bad.Call, s, frontEnd, answer, bad.Code)
			}
		}
		answer, _ := json.Marshal(object{"error": way.client()})
		expect("the Go client", answer)
		answer, _ = json.Marshal(agent.try(way.tool, way.arguments))
		expect("MCP", answer)
		if way.cli != nil {
			expect("the command line", []byte(kosa8(t, append([]string{"--json"}, way.cli...)...).stdout))
		}
	}
}

func errorOf[T any](_ T, err error) error { return err }
