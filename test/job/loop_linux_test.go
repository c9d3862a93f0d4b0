//go:build vm

package job

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
)

// playTenRounds works on kosa8's own repository, in a worktree, as the guide describes.
func TestLongTenRounds(t *testing.T) {
	u := newUser(t)
	image, registryPort := u.devImage()
	u.labUp("--host-port", registryPort)
	host := func(script string) string { u.Helper(); return u.run("sh", "-ec", "cd work; "+script) }
	guest := func(script string) string {
		u.Helper()
		return u.run("kosa8", "sandbox", "exec", "day", "sh", "-ec", script)
	}
	same := func(what, got, want string) {
		u.Helper()
		if got != want {
			u.Fatalf("%s:\n got %s\nwant %s", what, got, want)
		}
	}
	checkout, err := filepath.Abs("../..")
	u.check(err)
	u.run("sh", "-ec", `git config --global user.name Ada; git config --global user.email ada@example.com
		git config --global --add safe.directory '*'
		git clone -q --depth 20 "file://$0" repository; git -C repository worktree add -q -b day ../work
		cd work; echo 0 >forced.out; echo '*.out' >>.gitignore
		git add -f .gitignore forced.out; git commit -qm start`, checkout)
	u.run("kosa8", "sandbox", "create", "day", "--image", image, "--copy", "work")
	server := guest(`mkdir build; echo warm >build/cache; cd /; redis-server --daemonize yes --save '' >/dev/null
		until redis-cli ping >/dev/null 2>&1; do sleep 0.1; done; pidof redis-server`)

	// Git itself compares each side's files with the one commit.
	const state = "git rev-parse HEAD; git status --porcelain --branch; git diff --full-index"
	for round := 1; round <= 10; round++ {
		host(fmt.Sprintf(`echo "host %d" >>README.md; mkdir -p notes; echo %[1]d >notes/%[1]d; rm -f notes/%d
			chmod +x "$(git ls-files docs | sed -n %[1]dp)"`, round, round-2))
		u.run("kosa8", "sync", "day")
		same("after the sync", guest(state), host(state))

		var result client.ExploreResult
		u.check(json.Unmarshal([]byte(u.run("kosa8", "explore", "day", "--json", "--promote", "--timeout", "5m",
			"--variant", "echo wrong >>README.md; rm go.mod; false",
			"--variant", fmt.Sprintf(`echo "sandbox %d" >>README.md; echo %[1]d >forced.out; echo %[1]d >ignored.out
				redis-cli incr rounds`, round))), &result))
		best := result.Best()
		if !result.Promoted || best.LinesAdded == nil || *best.LinesAdded != 2 || *best.LinesRemoved != 1 {
			u.Fatalf("round %d: %+v", round, result)
		}
		same(
			"the changes",
			u.run("kosa8", "apply", "day", "work", "--expect", u.run("kosa8", "diff", "day", "--digest")),
			"modified  README.md\nmodified  forced.out",
		)
		same("after the apply", guest(state), host(state))
		host(fmt.Sprintf("git add -A; git commit -qm 'round %d'", round))
	}
	u.run("kosa8", "sync", "day")
	same("in the end", guest(state), host("git rev-parse HEAD")+"\n## day")
	same("what was kept", guest("cat build/cache; redis-cli get rounds; pidof redis-server"), "warm\n10\n"+server)
	same(
		"the host's ignored files",
		host("git status --porcelain --ignored; tail -n 2 README.md"),
		"host 10\nsandbox 10",
	)

	guest("git checkout -qb agent; echo 1 >agent; git add agent; git commit -qm 'by the agent'; echo 2 >rest")
	u.expect(u.run("kosa8", "apply", "day", "work", "--branch", "fix", "-m", "the rest"), "with 2 new commits")
	same("the branch", strings.ReplaceAll(host("git status -sb; git log --format='%an: %s' day..fix"), "\n", ", "),
		"## day, Ada: the rest, Ada: by the agent")
	u.run("kosa8", "sandbox", "rm", "day")
	u.run("kosa8-lab", "down")
}
