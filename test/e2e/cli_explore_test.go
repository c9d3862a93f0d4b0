//go:build vm

package e2e

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestCLIExploreTable(t *testing.T) {
	name, logs := newSandbox(t), filepath.Join(t.TempDir(), "new", "logs")
	r := kosa8(t, "explore", name, "--log-dir", logs, "--variant", "echo a, b; echo lost >file; exit 1", "--variant",
		"true")
	expectMatch(t, r.stdout, strings.ReplaceAll(`^forked 2 branches in \d+ms

BRANCH +RESULT   TIME +VARIANT
 @-explore-\d+1   failed   \d+ms +echo a, b; echo lost >file; exit 1
\*@-explore-\d+2   ok       \d+ms +true
winner: @-explore-\d+2
$`, "@", name))
	branches := regexp.MustCompile(name+`-explore-\d+`).FindAllString(r.stdout, 2)
	if r.code != 0 || r.stderr != "" || !slices.Equal(sandboxNames(t, name+"-"), branches[1:]) {
		t.Errorf("%+v left %q", r, sandboxNames(t, name))
	}
	expectMatch(t, hostFile(logs, branches[0]+".stdout")+hostFile(logs, branches[0]+".patch"), `(?s)^a, b\n.*\+lost\n`)
}

func TestCLIExploreWithNoWinner(t *testing.T) {
	name := newSandbox(t)
	r := kosa8(t, "explore", name, "--timeout", "4s", "--variant", `printf 'first \033[2Jclue\n' >&2; exit 3`,
		"--variant", "echo second clue; sleep 1000")
	expectMatch(t, r.stdout, `failed .*\n.* timeout .*\nno winner: all variants failed\n$`)
	expectMatch(t, r.stderr, `1: exit status 3\n    first clue\n\n.*2: .*\n    second clue\n$`)
	if r.code != 1 || sandboxNames(t, name+"-") != nil {
		t.Errorf("status %d, and left %q", r.code, sandboxNames(t, name))
	}

	r = kosa8(t, "explore", name, "--json", "--keep", "nothing", "--variant", "false", "--variant", "false")
	kept := sandboxNames(t, name+"-")
	if explored := expectKeys(t, decodeObject(t, r.stdout),
		"winner"); r.code != 1 || explored["winner"] != nil || len(kept) != 2 ||
		!strings.Contains(r.stderr, kept[1]) {
		t.Errorf("%+v left %q", r, kept)
	}
}

func TestCLIExploreOptions(t *testing.T) {
	name := newSandbox(t)
	guestShell(t, name, "mkdir sub; echo >/etc/installed")
	variants := filepath.Join(
		hostFolder(t, map[string]string{"ideas": "\ufeff# ideas\r\necho 1 >n\r\n\r\necho $BEST >n; echo done\r\n"}),
		"ideas",
	)
	explored := expectKeys(
		t,
		kosa8JSON[any](t, "explore", name, "--variants-file", variants, "--label", "low", "--label", "high", "-e",
			"BEST=2.5", "-w", "/workspace/sub", "--score", "cat n", "--max-concurrency", "1", "--keep", "low"),
		"parent fork_ms winner branches",
	)
	branches := explored["branches"].([]any)
	best := expectKeys(t, branches[0],
		"name label variant ok score exit_code duration_ms output stdout_tail stderr_tail files_changed error kept")
	changed := expectKeys(t, best["files_changed"].([]any)[0], "path change")
	if best["name"] != explored["winner"] || best["label"] != "high" || best["score"] != 2.5 ||
		best["output"] != "done\n" ||
		changed["path"] != "sub/n" ||
		best["kept"] != false ||
		branches[1].(jsonObject)["kept"] != true {
		t.Errorf("explored: %v", explored)
	}

	expectMatch(t, mustKosa8(t, "explore", name, "--image", "builtin", "--first-success", "--keep-all",
		"--variant", "sleep 1000", "--variant", "test -d /workspace/sub && test ! -e /etc/installed"),
		`1 +stopped .*\n\*.*2 +ok .*\nwinner: .*\nkept: \S+1 \S+2\n$`)
}

func TestCLIExploreOnATerminal(t *testing.T) {
	name := newSandbox(t)
	screen := onTerminal(t, "explore", name, "--keep-all", "--variant", "true", "--variant", "sleep 1000")
	screen.await(`1 +ok \d+ms +true`)
	screen.await(`2 +running [\d.]+s +sleep 1000`)
	screen.send("\x03")
	screen.expectExit(130)
	if left := sandboxNames(t, name+"-"); left != nil {
		t.Errorf("Ctrl-C left %q", left)
	}
}

func TestCLIGuide(t *testing.T) {
	script := ""
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(
		hostFile(checkout, "docs", "guide.md"), -1,
	) {
		script += block[1]
	}
	shell := command(t, "bash", "-euo", "pipefail", "-c", script)
	shell.Dir = t.TempDir()
	r := run(t, shell)
	if r.code != 0 {
		t.Fatalf("status %d\n%s%s", r.code, r.stdout, r.stderr)
	}
	expectMatch(t, r.stdout,
		`(?s)got Hello-World\nit fails there too\n.*winner: slug\n.*\+echo .* tr A-Z a-z\n.*it passes here\n`+
			`modified  test.sh\nHEAD is now at .*promoted.*\n`+
			`echo "\$1" \| tr "A-Z " a-z- \| tr -d !\nmodified  slug.sh\n`+
			`.* \+1  -1  in 1 file\n.*└─ try2 .*\n# Run with sh.\npassed\n.*\n`+
			`Say when the test passes\n.*it is back\n`)
	if left := append(sandboxNames(t, "slug"), sandboxNames(t, "try")...); left != nil {
		t.Errorf("the guide left %q", left)
	}
}
