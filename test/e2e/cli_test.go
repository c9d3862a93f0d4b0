//go:build vm

package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// A jsonObject is decoded without the product's own types, so that a renamed key fails a test.
type jsonObject = map[string]any

func expectKeys(t *testing.T, value any, keys string) jsonObject {
	t.Helper()
	object, _ := value.(jsonObject)
	for _, key := range strings.Fields(keys) {
		if _, ok := object[key]; !ok {
			t.Fatalf("no %q in %v", key, value)
		}
	}
	return object
}

func expectMatch(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("%q does not match %q", text, pattern)
	}
}

func decodeObject(t *testing.T, text string) (object jsonObject) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &object); err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	return object
}

func expectFailure(t *testing.T, status int, code string, args ...string) {
	t.Helper()
	r := kosa8(t, append([]string{"--json"}, args...)...)
	if failure := expectKeys(t, decodeObject(t, r.stdout)["error"], "code message"); r.code != status ||
		failure["code"] != code {
		t.Errorf("kosa8 %q: %+v, want status %d and %s", args, r, status, code)
	}
}

func guestShell(t *testing.T, sandbox, script string) string {
	t.Helper()
	return mustKosa8(t, "sandbox", "exec", sandbox, "sh", "-c", script)
}

func hostFolder(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// hostFile is empty for a file that is missing.
func hostFile(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return string(text)
}

func TestCLIDoctor(t *testing.T) {
	report := kosa8JSON[jsonObject](t, "doctor", "--self-test")
	timed := ""
	for _, check := range report["checks"].([]any) {
		if check := expectKeys(t, check, "name status detail"); check["duration_ms"] != nil && check["status"] == "ok" {
			timed += fmt.Sprint(check["name"], " ")
		}
	}
	if report["ok"] != true || timed != "boot exec fork isolation remove " || len(sandboxNames(t, "self-test")) > 0 {
		t.Errorf("report: %v", report)
	}
	if text := mustKosa8(t, "doctor"); strings.Contains(text, "a lab serves the socket") != inLab(t) {
		t.Errorf("doctor is wrong about the lab:\n%s", text)
	}
	for _, verb := range []string{"status", "start"} {
		if status := expectKeys(
			t,
			kosa8JSON[any](t, "daemon", verb),
			"running pid version",
		); status["running"] != true {
			t.Errorf("daemon %s: %v", verb, status)
		}
	}
	expectKeys(t, kosa8JSON[any](t, "setup"), "dir arch kernel_release digest")
}

// This daemon has a home of its own and runs no guest, so it needs no hypervisor.
func TestCLIDaemonOnDemand(t *testing.T) {
	home, tokenDir := filepath.Join(t.TempDir(), "home"), hostFolder(t, map[string]string{"token": rand.Text()})
	alone := func(args ...string) string {
		cmd := exec.Command(binary("kosa8"), args...)
		cmd.Dir, cmd.Env = tokenDir, append(os.Environ(), "KOSA8_HOME="+home, "KOSA8_HOST=")
		r := run(t, cmd)
		return fmt.Sprint(r.code, " ", r.stdout, r.stderr)
	}
	t.Cleanup(func() { alone("daemon", "stop") })
	expectMatch(t, alone("sandbox", "ls"), `^0 NAME +STATE .*\n$`)
	expectMatch(t, alone("daemon", "status"), `^0 the daemon is running: pid \d+`)
	expectMatch(t, alone("daemon", "stop")+alone("daemon", "status"), `^0 .*stopped\n0 .*not running\n$`)
	expectMatch(t, alone("daemon", "start", "--listen", "127.0.0.1:0", "--token-file", "missing"),
		`(?s)^1 .*missing: no such file`)
	expectMatch(t, alone("daemon", "start", "--listen", "127.0.0.1:0", "--token-file", "token", "--log-level", "debug"),
		`(?s)^0 .*listens on .*127\.0\.0\.1:\d+`)
}

func TestCLILifecycle(t *testing.T) {
	name := uniqueName(t)
	expectMatch(t, mustKosa8(t, "sandbox", "create", name, "--ttl", "1h", "--egress", "deny"),
		`^created `+name+` in \d+ms\n$`)
	expectFailure(t, 1, "already_exists", "sandbox", "create", name)
	expectMatch(
		t,
		mustKosa8(t, "fork", name, "-n", "2", "--prefix", name+"-try"),
		strings.ReplaceAll(
			`^forked N into 2 sandboxes in \d+ms\n  N-try1\t192\.168\.127\.2\n  N-try2\t192\.168\.127\.2\n$`,
			"N",
			name,
		),
	)
	forked := expectKeys(t, decodeObject(t, mustKosa8(t, "fork", name+"-try1", "--json")),
		"parent pause_ms duration_ms sandboxes")
	grandchild := expectKeys(t, forked["sandboxes"].([]any)[0], "name ip")["name"].(string)
	expectMatch(t, mustKosa8(t, "sandbox", "ls", "--tree"),
		`(?m)^`+name+` +running .*\n├─ .*-try1 .*\n│  └─ `+grandchild+` .*\n└─ .*-try2 `)
	expectMatch(t, mustKosa8(t, "__complete", "sandbox", "rm", name+"-try2", name+"-"),
		`^`+name+`-try1\n`+grandchild+`\n:4\n$`)

	if r := kosa8(t, "sandbox", "rm", name+"-try2", "ghost", grandchild); r.code != 1 ||
		strings.Count(r.stdout, "removed") != 2 {
		t.Errorf("rm with one wrong name: %+v", r)
	}
	if renamed := kosa8JSON[jsonObject](t, "sandbox", "rename", name+"-try1",
		name+"-b"); renamed["name"] != name+"-b" ||
		renamed["parent"] != name {
		t.Errorf("renamed: %v", renamed)
	}
	guestShell(t, name, "echo kept >file")
	for _, step := range [][2]string{
		{"pause", "paused"}, {"resume", "running"}, {"stop", "stopped"}, {"start", "running"},
	} {
		if info := kosa8JSON[[]jsonObject](t, "sandbox", step[0], name)[0]; info["state"] != step[1] {
			t.Errorf("after %s: %v", step[0], info)
		}
		if step[1] != "running" {
			expectFailure(t, 125, "wrong_state", "sandbox", "exec", name, "true")
		}
	}
	// With egress denied, the sandbox's own gateway refuses the name, and no query leaves it.
	expectMatch(t, guestShell(t, name, "cat file; nc refused.invalid 1 2>/dev/null || true"), `^kept\n$`)
	expectMatch(t, mustKosa8(t, "sandbox", "inspect", name),
		`(?s)state: +running.*expires:.*shared.*private.*refusals:.*refused\.invalid`)
	expectKeys(t, kosa8JSON[any](t, "sandbox", "inspect", name), "name state usage refusals egress")
	expectKeys(t, kosa8JSON[[]any](t, "sandbox", "ls")[0], "name state parent")

	mustKosa8(t, "sandbox", "stop", name+"-b")
	pruned := expectKeys(t, kosa8JSON[any](t, "prune", "--all"), "sandboxes images freed_bytes")
	removed := kosa8JSON[map[string][]string](t, "sandbox", "rm", name)["removed"]
	if !slices.Contains(pruned["sandboxes"].([]any), any(name+"-b")) || !slices.Equal(removed, []string{name}) ||
		sandboxNames(t, name) != nil {
		t.Errorf("pruned %v and removed %v", pruned, removed)
	}
}

func TestCLIExec(t *testing.T) {
	env := filepath.Join(hostFolder(t, map[string]string{"env": "\ufeffexport A=\"a b\"\r\nB=file\r\n"}), "env")
	name := newSandbox(t, "--env-file", env, "-e", "B=flag")
	for _, c := range []struct {
		flags, command []string
		want           result
	}{
		{nil, []string{"sh", "-c", "echo out; echo err >&2; exit 3"}, result{"out\n", "err\n", 3}},
		{nil, []string{"echo", "-n", "--json", "--help"}, result{stdout: "--json --help"}},
		{
			[]string{"-e", "C=x,y", "-w", "/tmp", "-u", "65534"},
			[]string{"--", "sh", "-c", "echo $A $B $C $PWD; id -u"}, result{stdout: "a b flag x,y /tmp\n65534\n"},
		},
		{[]string{"-d"}, []string{"sleep", "1000"}, result{}},
		{
			[]string{"--timeout", "300ms"}, []string{"sleep", "1000"},
			result{stderr: "kosa8: the command timed out after 300ms\n", code: 124},
		},
	} {
		if r := kosa8(
			t,
			slices.Concat([]string{"sandbox", "exec"}, c.flags, []string{name}, c.command)...); r != c.want {
			t.Errorf("exec %q %q: %+v, want %+v", c.flags, c.command, r, c.want)
		}
	}
	for program, status := range map[string]int{"/etc/passwd": 126, "no-such-program": 127} {
		if r := kosa8(t, "sandbox", "exec", name, program); r.code != status || !strings.Contains(r.stderr, program) {
			t.Errorf("exec %s: %+v", program, r)
		}
	}
	r := kosa8(t, "sandbox", "exec", "--json", name, "sh", "-c", "echo out; echo err >&2; exit 3")
	if exit := decodeObject(t, r.stdout); r.code != 3 || exit["exit_code"] != 3.0 || exit["stdout"] != "out\n" ||
		exit["stderr"] != "err\n" {
		t.Errorf("exec --json: %+v", r)
	}

	data := make([]byte, 3<<20)
	rand.Read(data)
	cat := command(t, "kosa8", "sandbox", "exec", "-i", name, "cat")
	cat.Stdin = bytes.NewReader(data)
	if r := run(t, cat); r.code != 0 || r.stdout != string(data) {
		t.Errorf("cat returned %d of %d bytes, with status %d: %s", len(r.stdout), len(data), r.code, r.stderr)
	}
}

func TestCLIContainersAndPorts(t *testing.T) {
	port := strconv.Itoa(theDaemon(t).publishPort)
	name := newSandbox(t, "--copy", hostFolder(t, map[string]string{"index.html": "hello"}), "-p", "81")
	id := strings.TrimSpace(
		mustKosa8(t, "sandbox", "run", "-d", "--image", "builtin", name, "sh", "-c",
			"httpd -p 80; echo up; exec sleep 1000"),
	)
	eventually(t, "the server", func() bool { return mustKosa8(t, "sandbox", "logs", name, id) == "up\n" })
	expectMatch(t, mustKosa8(t, "sandbox", "ps", name), `(?m)^`+id+` +builtin +running +sh -c httpd`)
	expectMatch(t, mustKosa8(t, "sandbox", "exec", "--container", id, name, "pidof", "httpd"), `^\d+\n$`)

	expectMatch(t, mustKosa8(t, "sandbox", "port", name, port+":80"), `^127\.0\.0\.1:`+port+` -> 80\n$`)
	if ports := kosa8JSON[[]map[string]int](t, "sandbox", "port", name); len(ports) != 2 || ports[0]["guest"] != 81 ||
		ports[0]["host"] == 0 {
		t.Errorf("ports: %v", ports)
	}
	response, err := http.Get("http://127.0.0.1:" + port)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if page, _ := io.ReadAll(response.Body); string(page) != "hello" {
		t.Errorf("the page is %q", page)
	}

	mustKosa8(t, "sandbox", "kill", name, id)
	if logs := kosa8JSON[jsonObject](t, "sandbox", "logs", "-f", name, id); logs["stdout"] != "up\n" {
		t.Errorf("logs: %v", logs)
	}
	if container := expectKeys(
		t,
		kosa8JSON[[]any](t, "sandbox", "ps", name)[1],
		"id image state",
	); container["state"] != "exited" {
		t.Errorf("after kill: %v", container)
	}
	if r := kosa8(t, "sandbox", "run", "--image", "builtin", name, "--", "sh", "-c",
		"cat index.html; exit 7"); r.stdout != "hello" ||
		r.code != 7 {
		t.Errorf("run: %+v", r)
	}
}

func TestCLIFiles(t *testing.T) {
	dir := hostFolder(t, map[string]string{"edit": "old\n", "drop": "x\n", ".gitignore": "*.log\n"})
	name := newSandbox(t, "--copy", dir)
	mustKosa8(t, "sandbox", "cp", hostFolder(t, map[string]string{"new": "new\n"})+"/.", name+":")
	guestShell(t, name, "echo edited >edit; echo >a.log; rm drop; mkdir .git")

	const changes = "deleted   drop\nmodified  edit\nadded     new\n"
	expectMatch(t, mustKosa8(t, "diff", name), "^"+changes+"$")
	if all := kosa8JSON[[]jsonObject](t, "diff", name, "--all"); len(all) != 4 || all[0]["path"] != "a.log" ||
		all[0]["change"] != "added" {
		t.Errorf("diff --all: %v", all)
	}
	patch := mustKosa8(t, "diff", name, "--patch")
	check := command(t, "git", "apply", "--check")
	check.Dir, check.Stdin = dir, strings.NewReader(patch)
	if r := run(t, check); r.code != 0 || kosa8JSON[jsonObject](t, "diff", name, "--patch")["patch"] != patch {
		t.Errorf("git apply: %+v\n%s", r, patch)
	}

	expectFailure(t, 1, "conflict", "apply", name, hostFolder(t, map[string]string{"edit": "mine\n", "drop": "x\n"}))
	if mustKosa8(t, "apply", name, dir, "--dry-run") != changes || hostFile(dir, "edit") != "old\n" {
		t.Error("the dry run is wrong, or wrote")
	}
	if mustKosa8(t, "apply", name, dir) != changes ||
		hostFile(dir, "edit")+hostFile(dir, "new")+hostFile(dir, "drop") != "edited\nnew\n" {
		t.Error("apply is wrong")
	}
	out := t.TempDir()
	if r := kosa8(t, "sandbox", "cp", name+":/workspace",
		out); r.code != 0 || !strings.Contains(r.stderr, "left out") ||
		hostFile(out, "workspace", "edit") != "edited\n" {
		t.Errorf("cp out: %+v", r)
	}
}

func TestCLICheckpoints(t *testing.T) {
	name := newSandbox(t)
	guestShell(t, name, "echo 1 >n")
	if first := kosa8JSON[jsonObject](t, "checkpoint", name, "--label", "one", "--wait"); first["durable"] != true {
		t.Errorf("after --wait: %v", first)
	}
	guestShell(t, name, "echo 2 >n")
	expectMatch(t, mustKosa8(t, "checkpoint", name), `^made checkpoint \w+ of `+name)
	listed := kosa8JSON[[]any](t, "checkpoint", "ls", name)
	if len(listed) != 2 || expectKeys(t, listed[0], "id label created durable")["label"] != "one" {
		t.Errorf("checkpoints: %v", listed)
	}
	expectMatch(t, mustKosa8(t, "checkpoint", "ls", name), `^ID +LABEL +CREATED +DURABLE\n\w+ +one .* yes\n`)
	expectMatch(t, mustKosa8(t, "rewind", name, "--to", "one")+guestShell(t, name, "cat n"),
		`^rewound .*\(one\) in \d+ms\n1\n$`)
	expectMatch(t, mustKosa8(t, "rewind", name)+guestShell(t, name, "cat n"), `\n2\n$`)
	expectFailure(t, 1, "not_found", "rewind", name, "--to", "never")
}
