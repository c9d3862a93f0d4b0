//go:build vm

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestCLIJobWaitIsTheAttachedExplore(t *testing.T) {
	name, logs := newSandbox(t), t.TempDir()
	varying := regexp.MustCompile(`explore-\d{5}| *\d+ms *|TIME *`)
	for _, last := range []string{"echo yes >f", "echo no; exit 2"} {
		args := []string{
			"explore",
			name,
			"--variant",
			"printf 'a\\033[2J\\nb' >&2; false",
			"--variant",
			last,
			"--label",
			"bad",
		}
		attached := kosa8(t, args...)
		id := strings.TrimSpace(mustKosa8(t, append(args, "-d")...))
		waited := kosa8(t, "job", "wait", id, "--log-dir", logs)
		for _, r := range []*result{&attached, &waited} {
			r.stdout, r.stderr = varying.ReplaceAllString(r.stdout, ""), varying.ReplaceAllString(r.stderr, "")
		}
		if waited != attached {
			t.Errorf("wait gave %+v, and attached it was %+v", waited, attached)
		}
		expectMatch(t, kosa8(t, "job", "logs", id).stderr, `^bad \| a\nbad \| b\n$`)
		expectMatch(t, mustKosa8(t, "job", "ls"), id+` +explore +`+name+` +done .* failed`)
		if len(kosa8JSON[object](t, "job", "result", id)["branches"].([]any)) != 2 {
			t.Error("the result lacks its branches")
		}
		mustKosa8(t, "job", "rm", id)
	}
	patches, _ := filepath.Glob(filepath.Join(logs, "*2.patch"))
	if patch, _ := os.ReadFile(patches[0]); len(patches) != 2 || !strings.Contains(string(patch), "+yes") {
		t.Errorf("the patches are %q", patches)
	}

	started := kosa8JSON[struct{ Job string }](t,
		"sandbox", "exec", "-d", name, "sh", "-c", "echo out; echo err >&2; exit 3")
	if got := kosa8(t, "job", "wait", started.Job); got != (result{"out\n", "err\n", 3}) {
		t.Errorf("exec -d gave %+v, and wait %+v", started, got)
	}
	onTerminal(t, "sandbox", "exec", "-d", name, "true").await(`^job [0-9a-f]{12}\n`)
}

func TestMCPJobsAndEdits(t *testing.T) {
	name, a := newSandbox(t), newMCPAgent(t)
	a.expect(
		"exec",
		object{"name": name, "command": "absent", "detach": true, "wait_seconds": 30},
		`{"exit_code": 127}`,
	)
	a.expect("exec", object{"name": name, "command": `printf 'a\r\nb\r\nc\r\n' | tee f`, "wait_seconds": 50},
		`{"exit_code": 0, "stdout": "a\r\nb\r\nc\r\n", "running": null}`)
	edits := []object{{"old_text": "a\nb", "new_text": "a\nB"}}
	a.expect("edit_file", object{"name": name, "path": "f", "edits": edits}, `{"size_bytes": 9}`)
	expectMatch(
		t,
		a.try("edit_file", object{"name": name, "path": "f", "edits": edits})["error"].(object)["code"].(string),
		"conflict",
	)
	a.expect("read_file", object{"name": name, "path": "f", "start_line": 2, "max_lines": 1},
		`{"content": "B\r\n", "truncated": true, "next_line": 3, "next_offset": 6}`)
	refused := a.expect("exec", object{"name": name, "command": "nc host.kosa8.internal 9"}, `{"exit_code": 1}`)
	expectMatch(t, refused["refused"].(string), "host port is not allowed")

	slow := a.expect("exec", object{"name": name, "command": "sleep 1000", "wait_seconds": 0.1},
		`{"exit_code": -1, "running": true}`)["job"]
	a.expect("job_cancel", object{"job": slow}, `{"state": "canceled"}`)
	variants := []object{
		{"label": "fix", "command": "cat f", "edits": []object{{"path": "f", "old_text": "c", "new_text": "C"}}},
		{"label": "slow", "command": "sleep 1000"},
	}
	request := object{"name": name, "variants": variants, "wait_seconds": 0.1}
	job := a.expect("explore", request, `{"running": true}`)["job"]
	a.expect("job_wait", object{"job": job, "wait_seconds": 0.1}, `{"state": "running"}`)
	a.expect("job_cancel", object{"job": job, "branch": "slow"}, `{}`)
	if ended := a.expect(
		"job_wait",
		object{"job": job},
		`{"state": "done"}`,
	); ended["explore"].(object)["winner"] == nil {
		t.Errorf("got %v", ended)
	}
	a.expect("job_logs", object{"job": job, "branch": "fix"}, `{"text": "a\r\nB\r\nC\r\n"}`)
	expectMatch(t, a.expect("job_logs", object{"job": job, "branch": "1", "patch": true}, `{}`)["text"].(string), `\+C`)
	listed := a.expect("job_list", object{"name": name}, `{}`)["jobs"].([]any)
	if listed[len(listed)-1].(object)["job"] != job {
		t.Errorf("got %v", listed)
	}

	a.expect("checkpoint", object{"name": name, "label": "seed"}, `{}`)
	expectMatch(
		t,
		a.expect("checkpoint_list", object{"name": name}, `{}`)["checkpoints"].([]any)[0].(object)["label"].(string),
		"seed",
	)
	for _, verb := range []string{"pause", "stop"} {
		mustKosa8(t, "sandbox", verb, name)
		a.expect("start", object{"name": name}, `{"state": "running"}`)
	}
}
