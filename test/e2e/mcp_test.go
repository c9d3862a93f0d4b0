//go:build vm

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type object = map[string]any

// An mcpAgent is a client of `kosa8 mcp serve`.
type mcpAgent struct {
	t        *testing.T
	server   *exec.Cmd
	input    io.Closer
	session  *mcp.ClientSession
	progress chan string
}

func newMCPAgent(t *testing.T, flags ...string) *mcpAgent {
	a := &mcpAgent{
		t:        t,
		server:   command(t, "kosa8", append([]string{"mcp", "serve"}, flags...)...),
		progress: make(chan string, 1000),
	}
	input, _ := a.server.StdinPipe()
	output, _ := a.server.StdoutPipe()
	a.input, a.server.Stderr = input, os.Stderr
	if err := a.server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { input.Close(); _ = a.server.Wait() })
	agent := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) {
			a.progress <- r.Params.Message
		},
	})
	var err error
	if a.session, err = agent.Connect(t.Context(), &mcp.IOTransport{Reader: output, Writer: input}, nil); err != nil {
		t.Fatal(err)
	}
	return a
}

// try returns a tool's result, or its error.
func (a *mcpAgent) try(tool string, arguments object) (out object) {
	a.t.Helper()
	result, err := a.session.CallTool(a.t.Context(), &mcp.CallToolParams{Name: "sandbox_" + tool, Arguments: arguments})
	if err != nil {
		a.t.Fatalf("%s: %v", tool, err)
	}
	if result.IsError {
		_ = json.Unmarshal([]byte(result.Content[0].(*mcp.TextContent).Text), &out)
		return out
	}
	return result.StructuredContent.(object)
}

// expect calls a tool, whose result must have the fields of the JSON object want.
func (a *mcpAgent) expect(tool string, arguments object, want string) object {
	a.t.Helper()
	got, fields := a.try(tool, arguments), object{"error": nil}
	if err := json.Unmarshal([]byte(want), &fields); err != nil {
		a.t.Fatal(err)
	}
	for key, value := range fields {
		if !reflect.DeepEqual(got[key], value) {
			a.t.Fatalf("%s: got %v, want %s", tool, got, want)
		}
	}
	return got
}

func TestMCPEveryTool(t *testing.T) {
	dir, name, port := t.TempDir(), uniqueName(t), theDaemon(t).publishPort
	if err := os.WriteFile(filepath.Join(dir, "page"), []byte("before\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	a := newMCPAgent(t, "--allow-dir", dir, "--allow-publish", fmt.Sprint(port))
	a.expect("create", object{"name": name, "copy": dir, "env": object{"WHO": "agent"}}, `{"state": "running"}`)
	a.expect(
		"exec",
		object{
			"name":      name,
			"command":   `httpd -p 8080; echo "hello $WHO"; cat >&2; exit 3`,
			"stdin":     "in",
			"max_bytes": 6,
		},
		`{"exit_code": 3, "stdout": "agent\n", "stdout_truncated": true, "stderr": "in", "stderr_truncated": false}`,
	)
	a.expect("checkpoint", object{"name": name, "label": "clean"}, `{"label": "clean"}`)

	a.expect("write_file", object{"name": name, "path": "/tmp/a/big", "content": strings.Repeat("€", 200000)},
		`{"size_bytes": 600000}`)
	a.expect("read_file", object{"name": name, "path": "/tmp/a/big", "offset": 3, "max_bytes": 7},
		`{"content": "€€", "truncated": true, "next_offset": 9}`)
	a.expect("write_file", object{"name": name, "path": "page", "content": "YWZ0ZXIK", "encoding": "base64"}, `{}`)
	const changed = `"changes": [{"path": "page", "change": "modified"}]`
	a.expect("diff", object{"name": name, "patch": true, "max_bytes": 10},
		`{`+changed+`, "patch": "diff --git", "patch_truncated": true}`)
	a.expect("apply", object{"name": name, "dir": dir}, `{`+changed+`}`)
	if text, _ := os.ReadFile(filepath.Join(dir, "page")); string(text) != "after\n" {
		t.Errorf("apply wrote %q", text)
	}

	a.expect("rewind", object{"name": name}, `{"label": "clean"}`)
	a.expect("fork", object{"name": name, "prefix": name + "-f"}, `{"sandboxes": ["`+name+`-f1"]}`)
	a.expect("snapshot", object{"name": name + "-f1", "snapshot": name}, `{"snapshot": "`+name+`"}`)
	defer mustKosa8(t, "snapshot", "rm", name)
	a.expect("delete", object{"name": name + "-f1"}, `{}`)
	a.expect("create", object{"name": name + "-r", "snapshot": name}, `{"state": "running"}`)
	if listed := fmt.Sprint(
		a.expect("list", nil, `{}`),
	); !strings.Contains(listed, name+"-r") ||
		strings.Contains(listed, name+"-f1") {
		t.Errorf("list gave %s", listed)
	}
	a.expect("port", object{"name": name + "-r", "guest_port": 8080, "host_port": port},
		fmt.Sprintf(`{"ports": [{"host": %d, "guest": 8080}]}`, port))
	response, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/page", port))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if page, _ := io.ReadAll(response.Body); string(page) != "before\n" {
		t.Errorf("the restored server gave %q", page)
	}
}

func TestMCPAnExploreThatIsCutShortLeavesNoBranch(t *testing.T) {
	name := newSandbox(t)
	for how, cut := range map[string]func(*mcpAgent, context.CancelFunc) error{
		"cancelled": func(_ *mcpAgent, cancel context.CancelFunc) error { cancel(); return nil },
		"hung up":   func(a *mcpAgent, _ context.CancelFunc) error { _ = a.input.Close(); return a.server.Wait() },
		"SIGTERM": func(a *mcpAgent, _ context.CancelFunc) error {
			_ = a.server.Process.Signal(syscall.SIGTERM)
			return a.server.Wait()
		},
		"killed": func(a *mcpAgent, _ context.CancelFunc) error { return a.server.Process.Kill() },
	} {
		t.Run(how, func(t *testing.T) {
			a := newMCPAgent(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			forever := object{"command": "exec sleep 600", "timeout_seconds": 600}
			call := &mcp.CallToolParams{
				Name:      "sandbox_explore",
				Arguments: object{"name": name, "variants": []object{forever, forever}},
			}
			call.SetProgressToken("explore")
			go func() {
				result, err := a.session.CallTool(ctx, call)
				a.progress <- fmt.Sprint("ended: ", result, err)
			}()
			// One case also waits to hear from a call that has nothing to say.
			want, message := map[bool]string{false: "forked 2", true: "still working"}[how == "cancelled"], ""
			for !strings.HasPrefix(message, want) {
				if message = <-a.progress; strings.HasPrefix(message, "ended") {
					t.Fatal(message)
				}
			}
			eventually(t, "two branches", func() bool { return len(sandboxNames(t, name+"-")) == 2 })
			if err := cut(a, cancel); err != nil {
				t.Fatal(err)
			}
			eventually(t, "the branches to go", func() bool { return len(sandboxNames(t, name+"-")) == 0 })
		})
	}
}

func TestMCPKeepsToItsNetworkRules(t *testing.T) {
	open, name := newSandbox(t), uniqueName(t)
	mustKosa8(t, "snapshot", "create", open, open)
	t.Cleanup(func() { mustKosa8(t, "snapshot", "rm", open) })
	a := newMCPAgent(t, "--egress-allow", "pypi.org")
	for _, refused := range []object{
		a.try("create", object{"image": fmt.Sprintf("localhost:%d/x", theDaemon(t).hostPort)}),
		a.try("exec", object{"name": open, "command": "true"}),
	} {
		expectMatch(t, fmt.Sprint(refused), `code:forbidden .*(--allow-registry|can reach more)`)
	}
	for _, from := range []object{{"name": name + "a"}, {"name": name + "b", "snapshot": open}} {
		a.expect("create", from, `{"state": "running"}`)
		a.expect("exec", object{"name": from["name"], "command": "true"}, `{"exit_code": 0}`)
		rules := kosa8JSON[object](t, "sandbox", "inspect", from["name"].(string))
		expectMatch(t, fmt.Sprint(rules["egress"], rules["egress_allow"]), `^deny ?\[pypi.org\]$`)
	}
}
