package folder_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const committed = fiveLines + "git init -q; git add .; git commit -qm first; "

func TestABranchGetsCommitsAndNothingElse(t *testing.T) {
	for _, sub := range []host{"", "/d"} {
		top := newHost(t, committed)
		h := top + sub
		b := newBox(t, h)
		h.sh(t, "echo staged >f; git add f; echo dirty >f")
		b.sh(t, `git checkout -qb side; echo >side; git add .; git commit -qm side; git checkout -q main
			echo >own; git add .; git commit -qm own --author 'Agent <agent@example.com>'
			git merge -q --no-ff -m merge side
			git tag t; git config alias.a '!true'; mkdir -p .git/hooks; echo >.git/hooks/post-checkout
			echo stray | git hash-object -w --stdin; echo >rest`)
		before := tree(t, string(top), true)
		dry, err := b.apply(h, types.ApplyRequest{Branch: "work", DryRun: true})
		must(t, err)
		want(t, "a dry run's changes", fmt.Sprint(dry.Commits, differing(before, tree(t, string(top), true))), "4 []")

		made, err := b.apply(h, types.ApplyRequest{Branch: "work", Message: "the rest"})
		must(t, err)
		want(t, "the result", fmt.Sprint(made.Commits, listed(made.Changes)), "4added own, added rest, added side")
		want(t, "the log", h.sh(t, "git log --format='%s by %an' work | sort | tr '\n' ,"),
			"first by Ada,merge by Ada,own by Agent,side by Ada,the rest by Ada,")
		for _, path := range differing(before, tree(t, string(top), true)) {
			if !strings.HasPrefix(path, ".git/objects/pack/") && !strings.HasSuffix(path, "refs/heads/work") {
				t.Errorf("%s was written", path)
			}
		}
		want(t, "unreachable objects", h.sh(t, "git fsck --strict --unreachable --no-progress"), "")
	}
}

func TestABranchIsRefusedWithItsCause(t *testing.T) {
	h := newHost(t, committed+"git branch taken")
	b := newBox(t, h)
	check := unchanged(t, string(h))
	for name, code := range map[string]fault.Code{
		"taken": fault.Exists, "main": fault.Exists, "a..b": fault.Invalid, "-x": fault.Invalid, "HEAD": fault.Invalid,
	} {
		_, err := b.apply(h, types.ApplyRequest{Branch: name})
		wantError(t, err, code, name)
	}
	_, err := b.apply(newHost(t, ""), types.ApplyRequest{Branch: "work"})
	wantError(t, err, fault.Invalid, "no git repository")
	for script, cause := range map[string]string{
		`tree=$(printf '040000 tree %s\t.git\n' $(git rev-parse HEAD:d) | git mktree)
			git commit-tree -p kosa8/host -m hooks $tree >.git/refs/heads/main`: "hasDotgit",
		"echo --output=x >.git/refs/heads/main":            "is no commit",
		"git rev-parse kosa8/host:d >.git/refs/heads/main": "refused",
	} {
		b.sh(t, "cp .git/refs/kosa8/host .git/refs/heads/main; "+script)
		_, err := b.apply(h, types.ApplyRequest{Branch: "work"})
		wantError(t, err, fault.Corrupt, cause)
	}
	check()
}

func TestABranchOfARepositoryWithoutCommits(t *testing.T) {
	h := newHost(t, "git init -q; echo >a")
	made, err := newBox(t, h).apply(h, types.ApplyRequest{Branch: "work"})
	must(t, err)
	want(
		t,
		"the branch",
		h.sh(t, "git ls-tree --name-only "+made.Commit+"; git log --format=%s work"),
		"a\nWork from sandbox box",
	)
}
