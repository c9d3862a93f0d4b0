package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/vmm"
)

type result struct {
	stdout, stderr string
	status         int
}

func kosa8(t *testing.T, args ...string) result {
	var stdout, stderr strings.Builder
	status := Run(t.Context(), args, Streams{strings.NewReader(""), &stdout, &stderr})
	return result{stdout.String(), stderr.String(), status}
}

func (r result) problem(t *testing.T) wire.Cause {
	t.Helper()
	var document struct{ Error wire.Cause }
	if err := json.Unmarshal([]byte(r.stdout), &document); err != nil || document.Error.Message == "" {
		t.Fatalf("not a failure in JSON (%v): %+v", err, r)
	}
	return document.Error
}

// emptyHome gives the test a home that does not exist yet, and in which no daemon can be started.
func emptyHome(t *testing.T) string {
	home := filepath.Join(t.TempDir(), "home")
	t.Setenv("KOSA8_HOME", home)
	t.Setenv("KOSA8_HOST", "")
	t.Setenv("KOSA8_BIN", filepath.Join(home, "no-kosa8"))
	return home
}

// serve runs `daemon run` in this process until the test ends.
func serve(t *testing.T, flags ...string) {
	emptyHome(t)
	ctx, stop := context.WithCancel(context.Background())
	var stderr bytes.Buffer
	var status int
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		status = Run(ctx, append([]string{"daemon", "run"}, flags...), Streams{nil, io.Discard, &stderr})
	}()
	t.Cleanup(func() {
		stop()
		if <-ended; status != 0 {
			t.Errorf("the daemon ended with status %d: %s", status, &stderr)
		}
	})
	for !strings.Contains(kosa8(t, "daemon", "status").stdout, "pid") {
		select {
		case <-ended:
			t.FailNow()
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func eachCommand(visit func(*cobra.Command)) {
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		if !cmd.Hidden {
			visit(cmd)
			for _, sub := range cmd.Commands() {
				walk(sub)
			}
		}
	}
	walk(new(app).root())
}

func TestWrongUsage(t *testing.T) {
	home := emptyHome(t)
	for commandLine, want := range map[string]string{
		"":                                             "missing a command",
		"sandbox":                                      "missing a command",
		"forc web":                                     `did you mean "kosa8 fork"`,
		"exec web ls":                                  `did you mean "kosa8 sandbox exec"`,
		"create web --image node":                      `did you mean "kosa8 sandbox create" or`,
		"sandbox fork web -n 2":                        `unknown command "fork"; did you mean "kosa8 fork"?`,
		"sandbox explore web":                          `did you mean "kosa8 explore"?`,
		"explore web --variamt x":                      `did you mean "--variant"?`,
		"sandbox create a --mem 1G":                    `did you mean "--memory"?`,
		"sandbox create a -image x":                    `did you mean "--image"?`,
		"sandbox bogus":                                `unknown command "bogus"`,
		"help bogus":                                   `unknown command "bogus"`,
		"--bogus":                                      "unknown flag: --bogus",
		"fork":                                         "missing NAME",
		"fork a b":                                     `unexpected argument "b"`,
		"fork web -n 0":                                "1 or more",
		"fork web --prefix=":                           "empty",
		"sandbox create":                               "missing NAME",
		"sandbox create a --memory lots":               `"lots"`,
		"sandbox create a --disk 0":                    "above 0",
		"sandbox create a --ttl -1h":                   "above 0",
		"sandbox create a --egress some":               "any or deny",
		"sandbox create a -p 70000":                    "65535",
		"sandbox create a -p 0.0.0.0:80:80":            "only on 127.0.0.1",
		"sandbox create a --copy dir:":                 "no guest folder",
		"sandbox create a -e =secret":                  "needs a name",
		"sandbox exec":                                 "missing NAME and CMD",
		"sandbox exec web":                             "missing CMD",
		"sandbox exec web --":                          "missing CMD",
		"sandbox exec web -it sh":                      "before NAME",
		"sandbox exec -d -i web cat":                   "-d cannot",
		"sandbox run web":                              "missing --image",
		"sandbox rm":                                   "missing NAME",
		"sandbox rename a":                             "missing NEW",
		"sandbox cp a b":                               "NAME:PATH",
		"sandbox cp a:x b:y":                           "NAME:PATH",
		"sandbox port web http":                        "not a port",
		"sandbox kill web id -s LOUD":                  "such as TERM",
		"explore web":                                  "at least two variants",
		"explore web --variant true":                   "at least two variants",
		"explore web --variant a --variant=":           "empty",
		"explore web --max-concurrency 0":              "1 or more",
		"checkpoint":                                   "missing NAME",
		"checkpoint ls":                                "missing NAME",
		"apply web":                                    "missing DIR",
		"snapshot export":                              "missing SNAP and FILE",
		"daemon start --listen :1 --tls-key k":         "both",
		"daemon run --tls-cert c --tls-key k":          "need --listen",
		"completion tcsh":                              "bash, zsh or fish",
		"explore web --variant x --variant y --pods 2": "need --cluster",
		"explore web --variant x --variant y --cluster prod":                    "needs --registry",
		"explore web" + strings.Repeat(" --variant x", 257):                     "at most 256",
		"explore web --variant a --variant b" + strings.Repeat(" --label x", 3): "3 labels",
	} {
		args := strings.Fields(commandLine)
		if r := kosa8(
			t,
			args...); r.status != 2 || r.stdout != "" || !strings.Contains(r.stderr, want) ||
			!strings.Contains(r.stderr, "--help") {
			t.Errorf("kosa8 %s: %+v, want status 2 and %q", commandLine, r, want)
		}
		variants := [][]string{append([]string{"--json"}, args...)}
		if !strings.HasPrefix(commandLine, "sandbox exec ") && !strings.HasPrefix(commandLine, "sandbox run ") {
			variants = append(variants, append(args, "--json"))
		}
		for _, args := range variants {
			r := kosa8(t, args...)
			if p := r.problem(
				t,
			); r.status != 2 || r.stderr != "" || p.Code != "invalid_argument" ||
				!strings.Contains(p.Message, want) {
				t.Errorf("kosa8 %q: %+v", args, r)
			}
		}
	}
	if _, err := os.Stat(home); err == nil {
		t.Error("wrong usage made the home folder")
	}
}

func TestJSONFlagThatIsNotOurs(t *testing.T) {
	emptyHome(t)
	for _, commandLine := range []string{
		"sandbox exec --bogus web tool --json",
		"sandbox exec -de A=b --bogus web -- --json",
		"explore web --variant --json",
		"fork --json=false",
	} {
		if r := kosa8(t, strings.Fields(commandLine)...); r.status != 2 || r.stdout != "" {
			t.Errorf("kosa8 %s: %+v", commandLine, r)
		}
	}
}

func TestGuestCommandKeepsItsFlags(t *testing.T) {
	for commandLine, want := range map[string]string{
		"web ls -i --json --help":     "ls -i --json --help",
		"web -- ls -i":                "ls -i",
		"-w /tmp web git log -- file": "git log -- file",
		"web -w /tmp -- ls -- -i":     "ls -- -i",
		"web -- -odd":                 "-odd",
	} {
		c := &execCommand{app: new(app)}
		cmd := c.define("exec NAME CMD", "")
		cmd.RunE = func(*cobra.Command, []string) error { return nil }
		cmd.SetArgs(strings.Fields(commandLine))
		err := cmd.Execute()
		if got := strings.Join(c.command.Args, " "); err != nil || got != want || c.interactive ||
			(c.command.Dir != "") != strings.Contains(commandLine, "-w") {
			t.Errorf("exec %s: runs %q in %q, %v", commandLine, got, c.command.Dir, err)
		}
	}
}

func TestFailuresFromTheDaemon(t *testing.T) {
	serve(t)
	missing := filepath.Join(t.TempDir(), "missing")
	for commandLine, want := range map[string]string{
		"fork ghost":                             "not_found",
		"sandbox inspect ghost":                  "not_found",
		"sandbox rm ghost ghost2":                "not_found",
		"sandbox exec ghost true":                "not_found",
		"sandbox run --image builtin ghost":      "not_found",
		"explore ghost --variant a --variant b":  "not_found",
		"snapshot restore ghost web":             "not_found",
		"snapshot import " + missing + " snap":   "not_found",
		"sandbox create a --env-file " + missing: "not_found",
		"sandbox create bad/name":                "invalid_argument",
		"sandbox create a --memory 1M":           "invalid_argument",
		"daemon run":                             "already_exists",
	} {
		status := 1
		if strings.HasPrefix(commandLine, "sandbox exec") || strings.HasPrefix(commandLine, "sandbox run") {
			status = 125
		}
		args := strings.Fields(commandLine)
		if r := kosa8(t, args...); r.status != status || r.stdout != "" || !strings.HasPrefix(r.stderr, "kosa8: ") {
			t.Errorf("kosa8 %s: %+v", commandLine, r)
		}
		if r := kosa8(
			t,
			append([]string{"--json"}, args...)...); r.status != status ||
			string(r.problem(t).Code) != want {
			t.Errorf("kosa8 --json %s: %+v, want %s", commandLine, r, want)
		}
	}
	for _, commandLine := range []string{"sandbox ls --json", "--json snapshot ls", "image --json ls"} {
		if r := kosa8(t, strings.Fields(commandLine)...); r != (result{stdout: "[]\n"}) {
			t.Errorf("kosa8 %s: %+v", commandLine, r)
		}
	}
	if r := kosa8(t, "sandbox", "rm", "-f", "ghost"); r != (result{}) {
		t.Errorf("rm -f: %+v", r)
	}
}

func TestFailedExportKeepsTheEarlierFile(t *testing.T) {
	serve(t)
	path := filepath.Join(t.TempDir(), "earlier")
	if err := os.WriteFile(path, []byte("precious"), 0o600); err != nil {
		t.Fatal(err)
	}
	r := kosa8(t, "snapshot", "export", "ghost", path)
	kept, _ := os.ReadFile(path)
	if entries, _ := os.ReadDir(filepath.Dir(path)); r.status != 1 || string(kept) != "precious" || len(entries) != 1 {
		t.Errorf("%+v left %q and %v", r, kept, entries)
	}
}

func TestTCPNeedsItsToken(t *testing.T) {
	const token = "0123456789abcdef0123"
	file := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(file, []byte(token+"\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	serve(t, "--listen", "127.0.0.1:0", "--token-file", file)
	var status struct{ Listen string }
	if err := json.Unmarshal(
		[]byte(kosa8(t, "daemon", "status", "--json").stdout),
		&status,
	); err != nil ||
		status.Listen == "" {
		t.Fatalf("it listens on %q: %v", status.Listen, err)
	}
	t.Setenv("KOSA8_HOST", status.Listen)
	t.Setenv("KOSA8_TOKEN", "wrong-"+token)
	if r := kosa8(t, "sandbox", "ls", "--json"); r.problem(t).Code != "unauthorized" {
		t.Errorf("with a wrong token: %+v", r)
	}
	t.Setenv("KOSA8_TOKEN", token)
	if r := kosa8(t, "sandbox", "ls", "--json"); r != (result{stdout: "[]\n"}) {
		t.Errorf("with the token: %+v", r)
	}
}

// The kvm package tests each way in which a device can be unusable. Here this machine's own answer must get through.
func TestHypervisorVerdictReachesTheUser(t *testing.T) {
	serve(t)
	doctor, unusable := kosa8(t, "doctor"), vmm.Check()
	if unusable == nil {
		if !strings.HasPrefix(doctor.stdout, "ok       hypervisor") {
			t.Errorf("doctor: %+v", doctor)
		}
		return
	}
	if doctor.status != 1 || !strings.HasPrefix(doctor.stdout, "failed   hypervisor    "+unusable.Error()) {
		t.Errorf("doctor: %+v", doctor)
	}
	for _, args := range [][]string{{"doctor", "--self-test", "--json"}, {"sandbox", "create", "web", "--json"}} {
		r := kosa8(t, args...)
		if p := r.problem(
			t,
		); r.status != 1 || p.Code != "unavailable" ||
			!strings.Contains(p.Message, unusable.Error()) {
			t.Errorf("kosa8 %q: %+v", args, r)
		}
	}
}

func TestCommandsThatStartNoDaemon(t *testing.T) {
	home := emptyHome(t)
	// The stand-in leaves a trace if anything runs it.
	standIn := filepath.Join(t.TempDir(), "kosa8")
	if err := os.WriteFile(standIn, []byte("#!/bin/sh\nmkdir -p \"$KOSA8_HOME\"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("KOSA8_BIN", standIn)
	for commandLine, want := range map[string]string{
		"version":                   "kosa8 ",
		"--version":                 "kosa8 ",
		"version --json":            `"version"`,
		"daemon status":             "not running",
		"daemon status --json":      `"running": false`,
		"daemon stop":               "stopped",
		"mcp tools":                 "sandbox_explore",
		"mcp tools --json":          `"input_schema"`,
		"completion bash":           "__start_kosa8",
		"completion zsh":            "#compdef kosa8",
		"completion fish":           "complete -c kosa8",
		"__complete fork w":         ":4\n",
		"__complete sandbox exec w": ":4\n",
		"__complete sandbox res":    "resume",
		"explore --help":            "--image hides what was installed",
		"help sandbox create":       "--egress-allow",
		"sandbox exec --help":       "124",
	} {
		if r := kosa8(t, strings.Fields(commandLine)...); r.status != 0 || !strings.Contains(r.stdout, want) {
			t.Errorf("kosa8 %s: %+v, want %q", commandLine, r, want)
		}
	}
	if r := kosa8(t, "explore", "--help"); !strings.Contains(r.stdout, "--keep-all ") {
		t.Errorf("help clutters its switches: %s", r.stdout)
	}
	if r := kosa8(t, "doctor"); !strings.Contains(r.stdout, "not running") {
		t.Errorf("doctor: %+v", r)
	}
	if _, err := os.Stat(home); err == nil {
		t.Error("a daemon was started")
	}
}

func TestSetupNamesAMissingAgent(t *testing.T) {
	home := emptyHome(t)
	r := kosa8(t, "setup", "--agent", filepath.Join(home, "no-agent"), "--json")
	if r.status != 1 || !strings.Contains(r.problem(t).Message, "no-agent") {
		t.Errorf("%+v", r)
	}
}

func TestEveryCommandIsDocumented(t *testing.T) {
	reference, err := os.ReadFile("../../../docs/cli.md")
	if err != nil {
		t.Fatal(err)
	}
	pages := t.TempDir()
	if r := kosa8(t, "man", pages); r != (result{}) {
		t.Fatalf("man: %+v", r)
	}
	words := strings.FieldsFunc(string(reference), func(r rune) bool { return strings.ContainsRune(" \n`[],.|", r) })
	eachCommand(func(cmd *cobra.Command) {
		page, err := os.ReadFile(filepath.Join(pages, strings.ReplaceAll(cmd.CommandPath(), " ", "-")+".1"))
		if err != nil || !bytes.Contains(reference, []byte(strings.TrimPrefix(cmd.CommandPath(), "kosa8 "))) {
			t.Errorf("%s is missing from the reference or the manual pages (%v)", cmd.CommandPath(), err)
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if !slices.Contains(words, "--"+flag.Name) || !bytes.Contains(page, []byte("--"+flag.Name)) {
				t.Errorf("%s --%s is missing from the reference or its manual page", cmd.CommandPath(), flag.Name)
			}
		})
	})
}

func TestMCPOwnsStandardOutput(t *testing.T) {
	home := emptyHome(t)
	if r := kosa8(t, "--json", "mcp", "serve", "--allow-dir", home); r.status != 1 || r.stdout != "" ||
		!strings.Contains(r.stderr, home) {
		t.Errorf("with a folder that is missing: %+v", r)
	}
	if r := kosa8(t, "--json", "mcp", "serve", "--allow-publish", "0", "--allow-host-port", "5432"); r != (result{}) {
		t.Errorf("with a client that hangs up: %+v", r)
	}
}
