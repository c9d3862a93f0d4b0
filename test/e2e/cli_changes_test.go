//go:build vm

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
)

func hostShell(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := command(t, "sh", "-ec", script)
	cmd.Dir = dir
	return mustRun(t, cmd).stdout
}

func expectText(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestCLITwoBranchesAreComparedAndComeHome(t *testing.T) {
	dir := hostFolder(t, map[string]string{"a": "1\n2\n3\n4\n", "secret": "", ".env": "", ".gitignore": ".env\n"})
	name := uniqueName(t)
	expectMatch(t, kosa8(t, "sandbox", "create", name, "--copy", dir, "--exclude", "secret").stderr,
		`^warning: .*secrets.*: \.env; .*--exclude`)
	first, second := name+"-1", name+"-2"
	mustKosa8(t, "fork", name, "-n", "2", "--prefix", name+"-")
	guestShell(t, first, `! test -e secret && sed -i s/1/one/ a && printf '\0' >binary`)
	guestShell(t, second, `sed -i s/4/four/ a`)

	expectText(t, mustKosa8(t, "diff", first, "--stat"), " +1  -1  a\n binary  binary\n +1  -1  in 2 files\n")
	expectText(t, mustKosa8(t, "diff", first, second), "modified  a\ndeleted   binary\n")
	expectMatch(t, mustKosa8(t, "diff", first, second, "--patch", "--", "a"), `(?s)-one\n\+1\n.*\+four\n$`)
	digest := kosa8JSON[client.Comparison](t, "diff", first, "--stat").Digest
	if r := kosa8(t, "diff", first); r.stderr != "" || mustKosa8(t, "diff", first, "--digest") != digest+"\n" {
		t.Errorf("the digest is %s, and a bare diff gave %+v", digest, r)
	}
	for noColor, want := range map[string]bool{"": true, "1": false} {
		t.Setenv("NO_COLOR", noColor)
		screen := onTerminal(t, "diff", first, "--patch")
		screen.expectExit(0)
		expectMatch(t, screen.text(), `(?s)\n\+one\n.*digest: `+digest)
		if drawn := screen.output.String(); strings.Contains(drawn, "\x1b[32m+one") != want ||
			strings.Contains(drawn, "\x1b") != want {
			t.Errorf("with NO_COLOR=%s the terminal got %q", noColor, drawn)
		}
	}

	expectFailure(t, 1, "conflict", "apply", second, dir, "--expect", digest)
	expectText(t, mustKosa8(t, "apply", first, dir, "--expect", digest, "--", ":!binary"), "modified  a\n")
	expectFailure(t, 1, "conflict", "apply", second, dir)
	mustKosa8(t, "apply", "--merge", "--", second, dir)
	expectText(t, hostShell(t, dir, "cat a; ls"), "one\n2\n3\nfour\na\nsecret\n")
	guestShell(t, second, `sed -i s/1/uno/ a`)
	if r := kosa8(
		t,
		"apply",
		second,
		dir,
		"--markers",
	); r.code != 1 ||
		!strings.Contains(hostFile(dir, "a"), "<<<<<<< host") {
		t.Errorf("with markers: %+v", r)
	}

	// After a sync, the two no longer share a baseline.
	hostShell(t, dir, "printf 'one\n2\n3\n4\n' >a; echo >new")
	mustKosa8(t, "sync", first)
	expectText(t, mustKosa8(t, "diff", name, first), "modified  a\nadded     binary\nadded     new\n")

	if r := kosa8(
		t,
		"apply",
		first,
		t.TempDir(),
	); r.code != 0 ||
		!strings.Contains(r.stderr, "not where the copy came from") {
		t.Errorf("to another folder: %+v", r)
	}
}

func TestCLISyncWatchOutlastsAConflictAndARewind(t *testing.T) {
	dir := hostFolder(t, map[string]string{"a": "0\n"})
	name := newSandbox(t, "--copy", dir)
	mustKosa8(t, "checkpoint", name)
	arrives := func(text string) {
		t.Helper()
		eventually(t, text, func() bool { return guestShell(t, name, "cat a") == text })
	}
	screen := onTerminal(t, "sync", name, "--watch")
	screen.await("watching")
	hostShell(t, dir, "echo 1 >a")
	arrives("1\n")
	screen.await("modified  a")
	guestShell(t, name, "echo sandbox >a")
	hostShell(t, dir, "echo 2 >a")
	screen.await("changed both on the host and in the sandbox: a;")
	mustKosa8(t, "rewind", name)
	arrives("2\n")
	screen.send("\x03")
	screen.expectExit(0)
}

func TestCLIAKilledApplyLosesNothing(t *testing.T) {
	const count = 300
	files := map[string]string{}
	for i := range count {
		files[fmt.Sprintf("%03d", i)] = "old\n"
	}
	dir := hostFolder(t, files)
	name := newSandbox(t, "--copy", dir)
	guestShell(t, name, `for f in *; do echo new >$f; done`)
	apply := command(t, "kosa8", "apply", name, dir)
	if err := apply.Start(); err != nil {
		t.Fatal(err)
	}
	ended := make(chan error, 1)
	go func() { ended <- apply.Wait() }()
	// Files are swapped in order, so the kill falls among them or before they are remembered, unless it comes too late.
	for hostFile(dir, "000") != "new\n" && len(ended) == 0 {
		runtime.Gosched()
	}
	_, _ = apply.Process.Kill(), <-ended
	t.Logf("files written: %s", hostShell(t, dir, "cat * | grep -c new"))
	for file := range files {
		expectMatch(t, hostFile(dir, file), `^(old|new)\n$`)
	}
	mustKosa8(t, "apply", name, dir)
	guestShell(t, name, `for f in *; do echo old >$f; done`)
	mustKosa8(t, "apply", name, dir)
	left, _ := os.ReadDir(dir)
	if staging, _ := filepath.Glob(dir + "/.kosa8*"); len(left) != count || hostShell(t, dir, "sort -u *") != "old\n" {
		t.Errorf("%d files are left, with %v", len(left), staging)
	}
}

func TestMCPCarriesChangesBothWays(t *testing.T) {
	top, name := hostFolder(t, map[string]string{"a": "1\n2\n3\n4\n", "secret": ""}), uniqueName(t)
	hostShell(
		t,
		top,
		"git init -q; git config user.name Ada; git config user.email ada@example.com; mkdir sub; echo >sub/f; "+
			"git add a sub; git commit -qm a",
	)
	a := newMCPAgent(t, "--allow-dir", top)
	a.expect("create", object{"name": name, "copy": top, "exclude": []string{"secret"}}, `{}`)
	hostShell(t, top, "echo >b")
	a.expect("sync", object{"name": name}, `{"changes": [{"path": "b", "change": "added"}]}`)
	explored := a.expect("explore", object{
		"name": name, "promote": true, "variants": []object{{"command": "sed -i s/1/one/ a"}, {"command": "false"}},
	}, `{"promoted": true}`)
	expectText(t, fmt.Sprint(explored["branches"].([]any)[0].(object)["lines_added"]), "1")
	digest := a.expect("diff", object{"name": name, "paths": []string{"a"}}, `{"lines_added": 1}`)["digest"]
	hostShell(t, top, "sed -i.old s/4/four/ a")
	a.expect("apply", object{"name": name, "dir": top, "merge": true, "expect": digest}, `{"total": 1}`)
	// The built-in image has no git, and needs none for what is uncommitted.
	a.expect("apply", object{"name": name, "dir": top, "branch": "work"}, `{"total": 2}`)
	expectText(t, hostShell(t, top, "cat a; git diff --name-only HEAD work"), "one\n2\n3\nfour\na\nb\n")

	narrow := newMCPAgent(t, "--allow-dir", top+"/sub")
	for tool, arguments := range map[string]object{
		"sync": {"name": name}, "apply": {"name": name, "dir": top + "/sub", "branch": "other"},
	} {
		expectMatch(t, fmt.Sprint(narrow.try(tool, arguments)), `code:forbidden .*--allow-dir`)
	}
}
