package folder_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// Each script starts beside a repository called seed, and ends in the folder to copy.
var layouts = map[string]string{
	"plain":     "cd seed",
	"worktree":  "git -C seed worktree add -q ../w && cd w",
	"detached":  "git -C seed worktree add -q --detach ../w && cd w",
	"submodule": "git init -q top && cd top && git submodule -q add ../seed m && cd m",
	"with a submodule": "git clone -q seed lib && cd seed && git submodule -q add ../lib lib && " +
		"git commit -qm lib && " +
		"git worktree add -q ../w && cd ../w && git submodule -q update --init",
	"subfolder":               "cd seed/a",
	"subfolder of a worktree": "git -C seed worktree add -q ../w && cd w/a/b",
	"sparse":                  "git clone -q seed c && cd c && git sparse-checkout set --sparse-index a",
	"shallow":                 `git clone -q --depth 1 "file://$PWD/seed" c && cd c`,
	"partial": "git -C seed config uploadpack.allowFilter true && " +
		`git clone -q --sparse --filter=blob:none "file://$PWD/seed" c && cd c && git sparse-checkout set a`,
	"borrowed objects": "git clone -q --shared --separate-git-dir data seed c && cd c",
	"split index":      "cd seed && git update-index --split-index",
}

var (
	folders = []string{"", "a/", "a/b/", "a/b/a/", "b/"}
	names   = []string{"x", "y.o", "z.txt", "é q", "x.swp"}
)

func drawRules(t *rapid.T, label string) string {
	rule := rapid.SampledFrom([]string{
		"*.o", "!y.o", "/x", "x", "b/x", "a/**/z.txt", "/a/b/a/", "**/a/é*", "!/a/b/y.o", "a/b/*/x", "a/b/a/**", "z.*",
	})
	return strings.Join(rapid.SliceOfN(rule, 0, 3).Draw(t, label), "\n") + "\n"
}

// drawEdits returns a script. Its files end in tag, so that the two sides' are never the same by chance.
func drawEdits(t *rapid.T, tag string, inFolders []string) (script string) {
	for i := range rapid.IntRange(3, 8).Draw(t, "edits") {
		dir := rapid.SampledFrom(inFolders).Draw(t, "folder")
		path := "'./" + dir + rapid.SampledFrom(names).Draw(t, "name") + "'"
		script += "mkdir -p ./" + dir + "\n" + strings.ReplaceAll(rapid.SampledFrom([]string{
			`rm -f @; printf 'one\n%s\n' TAG >@`, `rm -f @; printf 'one\r\n%s\r\n' TAG >@`, "rm -f @",
			"test -L @ || ! test -f @ || chmod +x @", "ln -sf TAG @",
		}).Draw(t, "edit"), "@", path) + "\n"
		script = strings.ReplaceAll(script, "TAG", fmt.Sprint(tag, i))
	}
	return script
}

func drawSeed(t *rapid.T) string {
	script := "git init -q --object-format=" + rapid.SampledFrom([]string{"sha1", "sha1", "sha256"}).Draw(t, "hash") +
		" seed && cd seed\n"
	for _, dir := range folders {
		script += "mkdir -p ./" + dir + "\n"
		for _, name := range names[:4] {
			script += fmt.Sprintf("printf 'one\\ntwo\\n' >'%s%s'\n", dir, name)
		}
	}
	script += "git add -A && git commit -qm first\n" // so some tracked files will match the rules
	for _, dir := range folders[:3] {
		script += fmt.Sprintf("printf %%s '%s' >%s.gitignore\n", drawRules(t, dir+".gitignore"), dir)
	}
	attributes := rapid.SampledFrom([]string{"", "* text=auto", "*.txt text eol=crlf", "a/b/** text eol=crlf"})
	return script + fmt.Sprintf("echo '%s' >.gitattributes\n", attributes.Draw(t, "attributes")) +
		"git rm -q --cached a/y.o a/b/x a/b/a/z.txt && " +
		"git add -f .git[ai]* a/.git* a/b/.git* && git commit -qm second; cd ..\n"
}

// Stat data can make git status doubt a file whose line ends it would convert, so this goes by contents.
const (
	status = "git diff --cached --name-status --no-renames --relative; echo; " +
		"git diff --full-index --no-renames --relative 2>/dev/null; echo; git ls-files -o --exclude-standard"
	headTree = "git rev-parse HEAD:./"
	// fullTree is what git add -A would commit. By the index's time, git knows which entries it cannot trust.
	fullTree = `export GIT_INDEX_FILE="$(git rev-parse --absolute-git-dir)/all"
		cp -p "${GIT_INDEX_FILE%all}index" "$GIT_INDEX_FILE"
		git add -A --sparse 2>/dev/null; git write-tree`
)

// agree checks that both sides' git say the same, and that only files which the host's git ignores differ.
func agree(t *rapid.T, when string, h host, b *box) {
	t.Helper()
	want(t, "git's status "+when, b.sh(t, status), h.sh(t, status))
	want(t, "the commit's tree "+when, b.sh(t, headTree), h.sh(t, headTree))
	for _, path := range differing(tree(t, string(h), false), tree(t, b.dir, false)) {
		if h.sh(t, "git check-ignore -q '"+path+"' || echo no") == "no" {
			t.Fatalf("%s differs %s, and git does not ignore it", path, when)
		}
	}
}

func TestEveryLayoutAgreesWithGit(t *testing.T) {
	for name, layout := range layouts {
		if testing.Short() && !strings.Contains(name, "of a worktree") {
			continue
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			top := string(newHost(t, ""))
			rapid.Check(t, func(t *rapid.T) {
				scratch, err := os.MkdirTemp(top, "")
				must(t, err)
				seed := drawSeed(t)
				if strings.Contains(name, "submodule") || name == "partial" {
					seed = strings.Replace(seed, "sha256", "sha1", 1) // git cannot mix the two
				}
				h := host(host(scratch).sh(t, seed+layout+" && pwd"))
				h.sh(t, fmt.Sprintf(`git config core.autocrlf %s; cd "$(git rev-parse --git-common-dir)"
					mkdir -p info; printf %%s '%s' >info/exclude`,
					rapid.SampledFrom([]string{"false", "true", "input"}).Draw(t, "autocrlf"), drawRules(t, "exclude")))
				within := folders
				if name == "sparse" || name == "partial" {
					within = folders[:4]
				}
				playRounds(t, scratch, h, within)
			})
		})
	}
}

func playRounds(t *rapid.T, scratch string, h host, within []string) {
	h.sh(t, drawEdits(t, "dirty", within))
	b := newBoxIn(t, scratch, h)
	defer b.store.Close()
	want(t, "warnings", fmt.Sprint(b.warnings), "[]")
	b.wantDiff(t, "")
	agree(t, "after the copy", h, b)
	for round := range 2 {
		b.sh(t, drawEdits(t, fmt.Sprint("sandbox", round), within))
		changes, _ := b.diff(t, false)
		for _, c := range changes {
			want(t, c.Path+" is listed, and ignored", h.sh(t, "git check-ignore '"+c.Path+"' || true"), "")
		}
		name := fmt.Sprint("round", round)
		made, err := b.apply(h, types.ApplyRequest{Branch: name})
		must(t, err)
		want(t, "the branch's tree", h.sh(t, "git rev-parse "+made.Commit+":./"), b.sh(t, fullTree))
		want(t, "changes outside the folder", h.sh(t, "git diff --name-only HEAD "+name+" -- :/ :!."), "")

		result, err := b.apply(h, types.ApplyRequest{})
		must(t, err)
		want(t, "applied", slices.Equal(result.Changes, changes), true)
		agree(t, "after apply", h, b)

		h.sh(t, drawEdits(t, fmt.Sprint("host", round), within))
		h.sh(t, rapid.SampledFrom([]string{
			"", "git add -A .", "git add -A . && git commit -qm more --allow-empty",
			"git checkout -qb other" + name + " && git add -A . && git commit -qm more --allow-empty",
		}).Draw(t, "git")+" 2>/dev/null")
		synced, err := b.sync()
		must(t, err)
		want(t, "warnings", fmt.Sprint(synced.Warnings), "[]")
		agree(t, "after sync", h, b)
		b.wantDiff(t, "")
		b.sh(t, "git fsck --no-dangling --no-progress --connectivity-only 2>&1 || "+
			`test -n "$(git config remote.origin.promisor)"`)
	}
}

func TestNoCredentialReachesTheSandbox(t *testing.T) {
	h := newHost(t, `git init -q && echo >a && git add a && git commit -qm a
		git remote add origin https://ada:SECRET@example.com/a.git?token=SECRET
		git remote add work ssh://git:SECRET@example.com/a.git
		git config branch.main.remote https://SECRET@example.com/a.git
		git config http.extraHeader 'Authorization: SECRET'
		git config url.https://SECRET@example.com/.insteadOf https://example.com/
		git config credential.helper 'store --file .git/logins' && echo SECRET >.git/logins
		git update-ref -m 'pull https://SECRET@example.com' refs/heads/b HEAD
		git clone -q . inner && git -C inner config github.token SECRET
		mkdir -p broken/.git && echo SECRET >broken/.git/config`)
	b := newBox(t, h)
	for path, text := range tree(t, b.dir, true) {
		want(t, path+" has the secret", strings.Contains(text, "SECRET"), false)
	}
	want(t, "the remotes", b.sh(t, "git remote get-url origin; git remote get-url work"),
		"https://example.com/a.git\nssh://git@example.com/a.git")
	want(
		t,
		"the author",
		b.sh(t, "git commit -qm b --allow-empty && git log -1 --format='%an %ae'"),
		"Ada ada@example.com",
	)
	want(
		t,
		"warnings",
		len(b.warnings) == 1 && strings.Contains(b.warnings[0], "broken is taken as a plain folder"),
		true,
	)
}

func TestASubfolderTakesNothingElseOfItsRepository(t *testing.T) {
	h := newHost(t, "git init -q && mkdir sub && echo >sub/a && echo private >b && git add . && git commit -qm private")
	b := newBox(t, h+"/sub")
	h.sh(t, "echo private too >b && echo 2 >sub/a && git commit -qam private")
	b.wantSync(t, "modified a")
	want(t, "private objects", b.sh(t, "git cat-file --batch-all-objects --batch | grep -ac private || true"), "0")
}

func TestAFolderThatItsRepositoryIgnoresIsPlain(t *testing.T) {
	h := newHost(t, "git init -q && echo '*' >.gitignore && mkdir sub && echo >sub/a") + "/sub"
	b := newBox(t, h)
	b.sh(t, "test ! -e .git && echo >b")
	b.wantApply(t, h, "added b")
}

func TestNothingFromASandboxRunsOnTheHost(t *testing.T) {
	h := newHost(
		t,
		`git init -q && printf '1\n2\n3\n' >a && mkdir hooks && echo >hooks/keep && git add . && git commit -qm a
		ran="touch $PWD/../ran"
		git config core.hooksPath hooks && git config core.fsmonitor hooks/monitor &&
		git config include.path ../settings
		git config filter.f.clean "$ran" && git config merge.m.driver "$ran" && git config diff.d.textconv "$ran"`,
	)
	b := newBox(t, h)
	ran := string(h) + "/../ran"
	b.sh(t, `git config core.hooksPath /dev/null
		for name in monitor reference-transaction post-index-change pre-commit; do
			printf '#!/bin/sh\ntouch `+ran+`\n' >hooks/$name && chmod +x hooks/$name
		done
		printf 'a merge=m diff=d\nf filter=f\n' >.gitattributes && echo >f && sed -i s/1/one/ a
		printf '[core]\nfsmonitor = touch `+ran+`\n' >settings
		git init -q --bare bare && git -C bare config core.fsmonitor 'touch `+ran+`' &&
		git -C bare config core.bare false
		git -C bare config core.worktree .. && echo >bare/objects/keep && echo >bare/refs/keep`)
	h.sh(t, "sed -i s/3/three/ a")
	_, err := b.apply(h, types.ApplyRequest{Merge: true})
	must(t, err)
	made, err := b.apply(h, types.ApplyRequest{Branch: "b"})
	must(t, err)
	want(t, "the warning", strings.Contains(fmt.Sprint(made.Warnings), "changes to f are not on the branch"), true)
	b.wantSync(t, "modified a")
	newBox(t, h)
	newBox(t, h+"/bare")
	_, err = os.Stat(ran)
	want(t, "a program ran", err == nil, false)
	h.sh(t, "git status >/dev/null; test -e ../ran") // the traps were live
}
