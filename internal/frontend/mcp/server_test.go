package mcp

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newClient starts a real daemon that has no guest bundle, so a create that passes every check is unavailable.
func newClient(t *testing.T) *client.Client {
	home := t.TempDir()
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- daemon.Run(t.Context(), daemon.Options{
			Home: home, Bundle: filepath.Join(home, "none"), Ready: func() { close(ready) },
		})
	}()
	select {
	case <-ready:
	case err := <-ended:
		t.Fatal(err)
	}
	t.Cleanup(func() { check(t, <-ended) })
	c, err := client.New(client.Options{Home: home, NoStart: true})
	check(t, err)
	return c
}

func connect(t *testing.T, options Options) *mcp.ClientSession {
	c := newClient(t)
	in, toServer := io.Pipe()
	fromServer, out := io.Pipe()
	ended := make(chan error, 1)
	go func() { ended <- Serve(context.Background(), c, options, in, out); out.Close() }()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).
		Connect(t.Context(), &mcp.IOTransport{Reader: fromServer, Writer: toServer}, nil)
	check(t, err)
	t.Cleanup(func() {
		session.Close()
		check(t, <-ended)
	})
	return session
}

type arguments = map[string]any

type refusal struct {
	tool string
	with arguments
	want fault.Code
}

func checkRefusals(t *testing.T, session *mcp.ClientSession, cases []refusal) {
	t.Helper()
	for _, c := range cases {
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "sandbox_" + c.tool, Arguments: c.with})
		check(t, err)
		var failure struct{ Error client.Error }
		text := result.Content[0].(*mcp.TextContent).Text
		check(t, json.Unmarshal([]byte(text), &failure))
		if !result.IsError || result.StructuredContent != nil || failure.Error.Code != string(c.want) ||
			failure.Error.Message == "" {
			t.Errorf("%s %v: got %s, want %s", c.tool, c.with, text, c.want)
		}
	}
}

func TestToolsAreListedWithSchemasAndHints(t *testing.T) {
	listed, err := connect(t, Options{}).ListTools(t.Context(), nil)
	check(t, err)
	got := map[string][]string{}
	for _, tool := range listed.Tools {
		hint := "adds"
		if tool.Annotations.ReadOnlyHint {
			hint = "reads"
		} else if *tool.Annotations.DestructiveHint {
			hint = "destroys"
		}
		got[hint] = append(got[hint], strings.TrimPrefix(tool.Name, "sandbox_"))
		input, _ := json.Marshal(tool.InputSchema)
		if tool.OutputSchema == nil || strings.Contains(string(input), `"null"`) {
			t.Errorf("%s has the schemas %s and %v", tool.Name, input, tool.OutputSchema)
		}
	}
	for hint, want := range map[string]string{
		"reads":    "checkpoint_list diff job_list job_logs job_wait list read_file",
		"adds":     "checkpoint create fork port snapshot start",
		"destroys": "apply delete edit_file exec explore job_cancel rewind sync write_file",
	} {
		if slices.Sort(got[hint]); strings.Join(got[hint], " ") != want {
			t.Errorf("%s: got %v, want %s", hint, got[hint], want)
		}
	}
}

// These are the rules of OpenAI's function calling outside its strict mode, and of Anthropic's and Gemini's tools.
func TestSchemasSuitStrictClients(t *testing.T) {
	var visit func(at string, schema map[string]any)
	visit = func(at string, schema map[string]any) {
		kind, single := schema["type"].(string)
		properties, listed := schema["properties"].(map[string]any)
		items, hasItems := schema["items"].(map[string]any)
		if !single || listed != (kind == "object") || hasItems != (kind == "array") {
			t.Errorf("%s needs one type, with properties for an object and items for an array: %v", at, schema)
		}
		for key := range schema {
			if !strings.Contains(" type description properties required items additionalProperties minimum maximum ",
				" "+key+" ") {
				t.Errorf("%s has the keyword %s", at, key)
			}
		}
		for name, property := range properties {
			visit(at+"."+name, property.(map[string]any))
		}
		if hasItems {
			visit(at+"[]", items)
		}
	}
	listed, err := connect(t, Options{}).ListTools(t.Context(), nil)
	check(t, err)
	for _, tool := range listed.Tools {
		schema := tool.InputSchema.(map[string]any)
		visit(tool.Name, schema)
		if properties, _ := schema["properties"].(map[string]any); len(properties) == 0 || len(tool.Name) > 64 ||
			len(tool.Description) > 1024 {
			t.Errorf("%s has no argument, or too long a name or description", tool.Name)
		}
	}
}

func TestSecretsAndJobsAreChecked(t *testing.T) {
	checkRefusals(t, connect(t, Options{Secrets: []string{"GIVEN"}}), []refusal{
		{"create", arguments{"secrets": []string{"OTHER"}}, fault.Forbidden},
		{"create", arguments{"snapshot": "s", "secrets": []string{"OTHER"}}, fault.Forbidden},
		{"create", arguments{"secrets": []string{"GIVEN"}}, fault.NotFound},
		{"job_wait", arguments{"job": "none"}, fault.NotFound},
		{"job_cancel", arguments{"job": ".."}, fault.Invalid},
		{"exec", arguments{"name": "a", "command": "true", "wait_seconds": -1}, fault.Invalid},
		{"edit_file", arguments{"name": "a", "path": "b", "edits": []any{}}, fault.Invalid},
		{"read_file", arguments{"name": "a", "path": "b", "offset": 1, "start_line": 1}, fault.Invalid},
	})
}

func TestTheManualNamesEveryToolAndArgument(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/mcp.md")
	check(t, err)
	for _, tool := range Tools() {
		_, row, _ := strings.Cut(string(manual), "\n| `"+tool.Name+"` |")
		row, _, _ = strings.Cut(row, "\n")
		var schema struct{ Properties map[string]any }
		text, _ := json.Marshal(tool.InputSchema)
		check(t, json.Unmarshal(text, &schema))
		for name := range schema.Properties {
			if !strings.Contains(row, "`"+name+"`") {
				t.Errorf("the row of %s lacks %s", tool.Name, name)
			}
		}
	}
}

func TestAnEmptyListFitsItsSchema(t *testing.T) {
	result, err := connect(t, Options{}).CallTool(t.Context(), &mcp.CallToolParams{Name: "sandbox_list"})
	check(t, err)
	if got, _ := json.Marshal(
		result.StructuredContent,
	); string(
		got,
	) != `{"sandboxes":[],"snapshots":[],"truncated":false}` {
		t.Fatalf("got %s", got)
	}
}

func TestEveryFailureHasACode(t *testing.T) {
	checkRefusals(t, connect(t, Options{}), []refusal{
		{"exec", arguments{"name": "web"}, fault.Invalid},
		{"exec", arguments{"name": 7, "command": "true"}, fault.Invalid},
		{"exec", arguments{"name": "web", "command": "true", "timeout": 1}, fault.Invalid},
		{"exec", arguments{"name": "web", "command": "true", "max_bytes": maxOutput + 1}, fault.Invalid},
		{"exec", arguments{"name": "web", "command": "true", "env": arguments{"A=B": "C"}}, fault.Invalid},
		{"exec", arguments{"name": "web", "command": "true"}, fault.NotFound},
		{"create", arguments{"memory": "lots"}, fault.Invalid},
		{"create", arguments{"snapshot": "s", "egress": "deny"}, fault.Invalid},
		{"read_file", arguments{"name": "web", "path": "f", "offset": -1}, fault.Invalid},
		{"write_file", arguments{"name": "web", "path": "f", "content": "!", "encoding": "base64"}, fault.Invalid},
		{"write_file", arguments{"name": "web", "path": "f", "content": "", "encoding": "hex"}, fault.Invalid},
		{"explore", arguments{"name": "web", "variants": []any{}, "max_concurrency": -1}, fault.Invalid},
	})
}

func TestNothingOnTheHostIsAllowedByDefault(t *testing.T) {
	dir := t.TempDir()
	checkRefusals(t, connect(t, Options{}), []refusal{
		{"create", arguments{"copy": dir}, fault.Forbidden},
		{"create", arguments{"copy": "."}, fault.Forbidden},
		{"create", arguments{"image": "oci:" + dir}, fault.Forbidden},
		{"create", arguments{"image": "oci-archive:" + dir + "/a.tar"}, fault.Forbidden},
		{"create", arguments{"image": "docker-archive:" + dir + "/a.tar:tag"}, fault.Forbidden},
		{"create", arguments{"host_ports": []int{5432}}, fault.Forbidden},
		{"create", arguments{"snapshot": "s", "host_ports": []int{5432}}, fault.Forbidden},
		{"create", arguments{"egress_allow": []string{"192.0.2.1:22"}}, fault.Forbidden},
		{"create", arguments{"egress_allow": []string{"192.0.2.0/24"}}, fault.Forbidden},
		{"create", arguments{"egress_allow": []string{"kosa8.invalid:443"}}, fault.Unavailable},
		{"apply", arguments{"name": "web", "dir": dir}, fault.Forbidden},
		{"port", arguments{"name": "web", "guest_port": 80}, fault.Forbidden},
	})
}

func TestOnlyWhatWasGivenIsAllowed(t *testing.T) {
	top := t.TempDir()
	given, other := top+"/given", top+"/given-not"
	for _, dir := range []string{given + "/inner", given + "/.git/hooks", other} {
		check(t, os.MkdirAll(dir, 0o700))
	}
	for link, to := range map[string]string{
		top + "/alias": given, given + "/in": "inner", given + "/out": other, given + "/inner:tag": other,
		given + "/dangling": other + "/missing",
	} {
		check(t, os.Symlink(to, link))
	}
	checkRefusals(
		t,
		connect(t, Options{Dirs: []string{top + "/alias"}, HostPorts: []int{5432}, PublishPorts: []int{8080}}),
		[]refusal{
			{"create", arguments{"copy": given}, fault.Unavailable},
			{"create", arguments{"copy": given + "/in"}, fault.Unavailable},
			{"create", arguments{"copy": given + "/missing"}, fault.Invalid},
			{"create", arguments{"copy": other}, fault.Forbidden},
			{"create", arguments{"copy": given + "/.."}, fault.Forbidden},
			{"create", arguments{"copy": given + "/out"}, fault.Forbidden},
			{"create", arguments{"copy": given + "/out/missing"}, fault.Forbidden},
			{"create", arguments{"copy": given + "/dangling"}, fault.Forbidden},
			{"create", arguments{"image": "oci:" + given + "/out:tag"}, fault.Forbidden},
			{"create", arguments{"image": "oci:" + given + "/inner:tag"}, fault.Forbidden},
			{"create", arguments{"host_ports": []int{5432}}, fault.Unavailable},
			{"create", arguments{"host_ports": []int{5432, 8080}}, fault.Forbidden},
			{"apply", arguments{"name": "web", "dir": given}, fault.NotFound},
			{"apply", arguments{"name": "web", "dir": given + "/out"}, fault.Forbidden},
			{"apply", arguments{"name": "web", "dir": given + "/.git/hooks"}, fault.Forbidden},
			{"apply", arguments{"name": "web", "dir": given + "/inner/.git"}, fault.Forbidden},
			{"port", arguments{"name": "web", "guest_port": 80, "host_port": 8080}, fault.NotFound},
			{"port", arguments{"name": "web", "guest_port": 80, "host_port": 5432}, fault.Forbidden},
			{"port", arguments{"name": "web", "guest_port": 80}, fault.Forbidden},
		},
	)
}

func TestAnImageInAGivenFolderKeepsItsTag(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	g, err := newGrants(Options{Dirs: []string{"."}})
	check(t, err)
	if ref, err := g.imageRef("oci:" + dir + ":v1"); err != nil || ref != "oci:"+dir+":v1" {
		t.Fatal(ref, err)
	}
}

func TestBadOptionsAreRefusedAtOnce(t *testing.T) {
	for _, options := range []Options{
		{Dirs: []string{""}}, {Dirs: []string{"server.go"}}, {Dirs: []string{"missing"}}, {HostPorts: []int{0}},
		{PublishPorts: []int{-1}},
	} {
		if err := Serve(
			t.Context(),
			nil,
			options,
			strings.NewReader(""),
			io.Discard,
		); fault.CodeOf(
			err,
		) != fault.Invalid {
			t.Errorf("%+v: %v", options, err)
		}
	}
}

func TestServeEndsWithItsContextThoughInputStaysOpen(t *testing.T) {
	in, open := io.Pipe()
	defer open.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	check(t, Serve(ctx, nil, Options{}, in, io.Discard))
}
