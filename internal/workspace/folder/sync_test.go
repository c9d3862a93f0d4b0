package folder_test

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

// settle waits until the file system's clock has moved on far enough for a file's times to vouch for it.
func settle(t *testing.T, h host, path string) {
	dir, err := workspace.OpenFolder(string(h))
	must(t, err)
	defer dir.Close()
	for token := workspace.Unsure; token == workspace.Unsure; {
		token, err = dir.Token(path)
		must(t, err)
	}
}

func TestSyncSendsOnlyWhatChanged(t *testing.T) {
	h := newHost(
		t,
		fiveLines+"printf 'out/\\n' >.gitignore; mkdir out; echo >out/old; head -c 1000000 /dev/zero >large",
	)
	settle(t, h, "large")
	b := newBox(t, h)
	b.sh(t, "echo built >out/new; echo mine >a")
	h.sh(t, "rm -r out d; echo >d; chmod 700 b; ln -s a link; mkdir -p new/deep; echo >new/deep/f")
	settle(t, h, "new/deep/f")
	b.wantSync(t, "modified b, added d, deleted d/f, added link, added new/deep/f")
	want(t, "the large file was sent", b.sent > 100000, false)
	want(
		t,
		"what differs",
		fmt.Sprint(differing(tree(t, string(h), false), tree(t, b.dir, false))),
		"[a out/new out/old]",
	)
	b.wantDiff(t, "modified a")
	b.wantSync(t, "")
	want(t, "bytes sent with nothing changed", b.sent, 0)

	h.sh(t, "touch -r b ../time; echo 9 >b; touch -r ../time b")
	b.wantSync(t, "modified b")
}

func TestSyncRefusesWhatChangedOnBothSides(t *testing.T) {
	h := newHost(t, fiveLines+"echo >same; echo >fine; git init -q; git add .; git commit -qm a")
	b := newBox(t, h)
	b.sh(t, "sed -i s/1/one/ a; rm b; echo 1 >d/f; echo 1 >new; echo 1 >same")
	h.sh(t, "sed -i s/5/five/ a; echo 1 >b; rm d/f; echo 2 >new; echo 1 >same; echo 1 >fine; git commit -qam b")
	check := unchanged(t, string(h), b.dir, b.store.Name()+"/contents")
	_, err := b.sync()
	wantError(t, err, fault.Conflict, ": a, b, d/f, new; ", "apply --merge")
	check()

	b.sh(t, "echo 0 >b; rm d/f new; echo >way")
	_, err = b.apply(h, types.ApplyRequest{Merge: true, Paths: []string{"a"}})
	must(t, err)
	h.sh(t, "mkdir way; echo >way/f") // which only the guest can find to be blocked
	check = unchanged(t, b.dir, b.store.Name()+"/contents", b.store.Name()+"/index")
	_, err = b.sync()
	wantError(t, err, fault.Conflict, ": way/f; ")
	check()

	b.sh(t, "rm way")
	b.wantSync(t, "modified a, modified b, modified fine, added new, added way/f")
	b.wantDiff(t, "")
}

func TestSyncKnowsWhatWasApplied(t *testing.T) {
	h := newHost(t, fiveLines)
	b := newBox(t, h)
	b.wantSync(t, "")
	b.sh(t, "echo 1 >b; echo 1 >d/f; echo >new; echo 1 >a")
	b.wantApply(t, h, "modified a, modified b, modified d/f, added new")
	b.sh(t, "echo 2 >b")
	h.sh(t, "echo mine >a; echo 0 >d/f; rm new")
	b.wantSync(t, "modified a, modified d/f, deleted new")
	b.wantDiff(t, "modified b")
	b.sh(t, "echo 3 >d/f")
	b.wantApply(t, h, "modified b, modified d/f")
	want(t, "the host", h.sh(t, "echo * $(cat a b d/f)"), "a b d mine 2 3")
}

func TestSyncFollowsNoLinkThatASandboxMade(t *testing.T) {
	h := newHost(t, fiveLines+"git init -q; git add .; git commit -qm a; mkdir ../private; echo SECRET >../private/f")
	first, second := newBox(t, h), newBox(t, h)
	first.sh(t, "rm -r d; ln -s ../private d")
	first.wantApply(t, h, "added d, deleted d/f")
	second.wantSync(t, "added d, deleted d/f")
	want(t, "the secret", strings.Contains(fmt.Sprint(tree(t, second.dir+"/..", true)), "SECRET"), false)
}

func TestSyncRefusesAnUnrelatedFolder(t *testing.T) {
	b := newBox(t, newHost(t, fiveLines))
	check := unchanged(t, b.dir)
	_, err := folder.Sync(ctx, b, string(newHost(t, "echo >other")), types.SyncOptions{})
	wantError(t, err, fault.Invalid, "not where the copy came from", "no file in common")
	check()
}

func TestACutUpdateWritesNothing(t *testing.T) {
	b := newBox(t, newHost(t, fiveLines))
	file := workspace.FileOf(0o644, []byte("new"))
	set := workspace.ChangeSet{Changes: []workspace.Change{
		{Path: "x", New: file, Host: file, HostKnown: true}, {Path: "y", New: file, Host: file, HostKnown: true},
	}}
	var stream bytes.Buffer
	must(t, set.Send(&stream))
	check := unchanged(t, b.dir, b.store.Name())
	for length := range stream.Len() {
		wantError(t, b.Update(ctx, types.UpdateRequest{}, bytes.NewReader(stream.Bytes()[:length])), fault.Corrupt)
		check()
	}
	must(t, b.Update(ctx, types.UpdateRequest{}, &stream))
	want(t, "the files", b.sh(t, "cat x y"), "newnew")
}

func TestSyncKeepsTheSandboxsCommitsAndStagedFiles(t *testing.T) {
	for _, sub := range []host{"", "/d"} {
		h := newHost(t, fiveLines+"echo '*.o' >.gitignore; git init -q; git add .; git commit -qm first") + sub
		b := newBox(t, h)
		b.sh(t, "echo >forced.o; git add -f forced.o; git tag mine")
		h.sh(t, "echo >one; git add one; git commit -qm one")
		want(t, "the commit", b.wantSync(t, "added one").Commit, h.sh(t, "git rev-parse HEAD"))
		want(t, "the status", b.sh(t, "git status -sb; git tag"), "## main\nA  forced.o\nmine")

		own := b.sh(t, "git commit -qm own; git rev-parse HEAD")
		h.sh(t, "echo >two; git add two")
		want(t, "warnings", len(b.wantSync(t, "added two").Warnings), 0)
		_, err := b.apply(h, types.ApplyRequest{Branch: "work"})
		must(t, err)
		h.sh(t, "git commit -qm two")
		result := b.wantSync(t, "")
		want(t, "the warning", strings.Contains(fmt.Sprint(result.Warnings), "commits of its own"), true)
		want(
			t,
			"HEAD",
			b.sh(t, "git rev-parse HEAD; git status -s; git diff --name-only kosa8/host"),
			own+"\nA  two\nforced.o",
		)

		h.sh(t, "git merge -q --no-edit work")
		want(t, "once merged", fmt.Sprint(b.wantSync(t, "").Warnings, b.sh(t, "git status -s; git rev-parse HEAD:./")),
			"[]"+h.sh(t, "git rev-parse HEAD:./"))
		for _, branch := range []string{"work", "main", "work"} {
			h.sh(t, "git checkout -q "+branch)
			want(t, "on "+branch, fmt.Sprint(b.wantSync(t, "").Warnings, b.sh(t, "git status -sb")), "[]## "+branch)
		}
	}
}

func TestSyncBringsASubmodulesCommitsAndANewRepository(t *testing.T) {
	h := newHost(t, `git init -q ../lib; git -C ../lib commit -qm a --allow-empty
		git init -q; git submodule -q add ../lib lib; git commit -qm a`)
	b := newBox(t, h)
	h.sh(
		t,
		`cd lib; echo >f; git add f; git commit -qm f; cd ..; git submodule -q add ../lib second; git commit -qam b`,
	)
	b.wantSync(t, "modified .gitmodules, added lib/f")
	const state = "git status -s; git submodule status | cut -c1-50"
	want(t, "the submodules", b.sh(t, "git submodule -q init; "+state), h.sh(t, state))
}

func TestExcludedFilesStayOutAndNeverLookDeleted(t *testing.T) {
	h := newHost(t, fiveLines+`echo >x.log; echo >keep.log; git init -q; git add .; git commit -qm a
		printf '\377\376d\0/\0\r\0\n\0*\0.\0l\0o\0g\0' >.kosa8ignore`) // UTF-16, as PowerShell saves it
	b := newBox(t, h, "/b", "!keep.log")
	want(t, "the sandbox", b.sh(t, "echo *; git status -s"), "a keep.log\n?? .kosa8ignore")
	h.sh(t, "echo 1 >b; echo >d/g; echo >late; git add .; git commit -qm b")
	_, err := folder.Sync(ctx, b, "", types.SyncOptions{Exclude: []string{"late", "a"}})
	must(t, err)
	h.sh(t, "echo 1 >late; rm a")
	b.wantSync(t, "")
	b.wantDiff(t, "")
	b.wantApply(t, h, "")
	want(t, "the sandbox", b.sh(t, "echo *; git status -s"), "a keep.log")
	made, err := b.apply(h, types.ApplyRequest{Branch: "work"})
	must(t, err)
	want(t, "the branch", made.Commit, h.sh(t, "git rev-parse HEAD"))
	for _, pattern := range []string{"", "a\nb", "./a", "#a"} {
		wantError(t, folder.CheckExclude([]string{pattern}), fault.Invalid)
	}
}

func TestIgnoredSecretsAreNamedBeforeTheCopy(t *testing.T) {
	h := newHost(t, `git init -q; mkdir keys node_modules; printf '.env*\nkeys\nnode_modules\n' >.gitignore
		touch .env .env.example node_modules/test.key tracked.key keys/cert.pem
		echo 'BEGIN PRIVATE KEY' >keys/tls.pem`)
	want(t, "the warning", strings.Contains(fmt.Sprint(newBox(t, h).warnings), ": .env, keys/tls.pem; "), true)
	want(t, "warnings once excluded", len(newBox(t, h, ".env", "keys/").warnings), 0)
}

func TestOnlyALargeCopyShowsProgress(t *testing.T) {
	h := newHost(t, "echo >a")
	var seen []types.Progress
	config := types.Config{CopyProgress: func(p types.Progress) { seen = append(seen, p) }}
	must(t, folder.Pack(ctx, io.Discard, string(h), config))
	want(t, "reports", len(seen), 0)
	h.sh(t, "head -c 40000000 /dev/zero >large")
	must(t, folder.Pack(ctx, io.Discard, string(h), config))
	middle, last := seen[len(seen)/2], seen[len(seen)-1]
	want(
		t,
		fmt.Sprint(middle, last),
		middle.Stage == "copying" && middle.Done < middle.Total && last.Stage == "done",
		true,
	)
}
