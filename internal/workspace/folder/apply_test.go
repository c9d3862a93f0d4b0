package folder_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const fiveLines = `printf '1\n2\n3\n4\n5\n' >a; echo 0 >b; mkdir d; echo 0 >d/f; `

func TestApplyRemembers(t *testing.T) {
	h := newHost(t, fiveLines)
	b, second := newBox(t, h), newHost(t, fiveLines)
	for _, step := range [][2]string{
		{"echo 1 >b; echo 1 >new", "modified b, added new"},
		{"", ""},
		{"echo 2 >b; echo 2 >new", "modified b, modified new"},
		{"echo 0 >b; rm new", "modified b, deleted new"},
		{"chmod 600 b", "modified b"},
		{"chmod 644 b", "modified b"},
		{"rm -r d; echo >d", "added d, deleted d/f"},
		{"rm d; mkdir d; echo 0 >d/f", "deleted d, added d/f"},
		{"ln -sf a b", "modified b"},
	} {
		b.sh(t, step[0])
		b.wantApply(t, h, step[1])
		want(t, "after "+step[0], fmt.Sprint(differing(tree(t, string(h), false), tree(t, b.dir, false))), "[]")
	}
	result, err := b.apply(second, types.ApplyRequest{})
	must(t, err)
	want(t, "to a second folder", listed(result.Changes), "modified b")
	want(t, "its warning", strings.Contains(fmt.Sprint(result.Warnings), "is not where the copy came from"), true)

	h.sh(t, "rm b; echo 0 >b") // as git checkout would
	b.wantApply(t, h, "modified b")
}

func TestApplyKeepsTheUsersOwnEdit(t *testing.T) {
	h := newHost(t, fiveLines)
	b := newBox(t, h)
	b.sh(t, "echo 1 >b; echo 1 >new")
	b.wantApply(t, h, "modified b, added new")
	h.sh(t, "echo mine >b; echo mine >new")
	b.wantApply(t, h, "")
	for _, script := range []string{"echo 2 >b; echo 2 >new", "echo 0 >b; rm new"} {
		b.sh(t, script)
		check := unchanged(t, string(h))
		_, err := b.apply(h, types.ApplyRequest{})
		wantError(t, err, fault.Conflict, ": b, new; ", "--merge")
		check()
	}
}

func TestADryRunAndIgnoredFilesAreNoUndo(t *testing.T) {
	h := newHost(t, "echo out >.gitignore")
	b := newBox(t, h)
	b.sh(t, "echo >out; echo >a")
	for _, request := range []types.ApplyRequest{{DryRun: true}, {All: true, Paths: []string{"out"}}} {
		_, err := b.apply(h, request)
		must(t, err)
	}
	b.wantApply(t, h, "added a")
	want(t, "the host's files", h.sh(t, "echo *"), "a out")
}

func TestTwoBranchesComeHome(t *testing.T) {
	h := newHost(t, fiveLines)
	first := newBox(t, h)
	second := first.sibling(t)
	first.sh(t, "sed -i s/1/one/ a; echo >first")
	second.sh(t, "sed -i s/5/five/ a; chmod +x a; echo >second")
	first.wantApply(t, h, "modified a, added first")
	_, err := second.apply(h, types.ApplyRequest{})
	wantError(t, err, fault.Conflict, ": a; ")
	result, err := second.apply(h, types.ApplyRequest{Merge: true})
	must(t, err)
	want(t, "merged", fmt.Sprint(result.Merged, result.Clashed), "[a] []")
	want(t, "the host", h.sh(t, "test -x a; echo * $(cat a)"), "a b d first second one 2 3 4 five")
	first.wantApply(t, h, "")
	second.wantApply(t, h, "")

	// The base is now what the second last gave, or this would clash with its own first edit.
	second.sh(t, "sed -i s/five/FIVE/ a")
	_, err = second.apply(h, types.ApplyRequest{Merge: true})
	must(t, err)
	want(t, "the host", h.sh(t, "echo $(cat a)"), "one 2 3 4 FIVE")
}

func TestClashesNeedMarkers(t *testing.T) {
	h := newHost(t, fiveLines+`printf '\0' >binary`)
	b := newBox(t, h)
	b.sh(t, `sed -i s/3/sandbox/ a; echo 1 >d/f; printf '\0s' >binary; rm b`)
	h.sh(t, `sed -i s/3/host/ a; printf '\0h' >binary; echo 1 >b`)
	check := unchanged(t, string(h))
	_, err := b.apply(h, types.ApplyRequest{Merge: true})
	wantError(t, err, fault.Conflict, ": a, b, binary; ", "--markers")
	_, err = b.apply(h, types.ApplyRequest{Markers: true})
	wantError(t, err, fault.Conflict, ": b, binary; ", ":!PATH")
	check()
	result, err := b.apply(h, types.ApplyRequest{Markers: true, Paths: []string{":!b*"}})
	must(t, err)
	want(t, "written", fmt.Sprint(listed(result.Changes), result.Clashed), "modified a, modified d/f[a]")
	want(t, "a", h.sh(t, "cat a"), "1\n2\n<<<<<<< host\nhost\n=======\nsandbox\n>>>>>>> sandbox\n4\n5")
}

func TestOnlyReviewedChangesAreApplied(t *testing.T) {
	h := newHost(t, fiveLines)
	b := newBox(t, h)
	b.sh(t, "echo 1 >b; echo 1 >d/f")
	_, reviewed := b.diff(t, false)
	check := unchanged(t, string(h))
	for _, scripts := range [][2]string{
		{"echo 2 >b", "echo 1 >b"}, {"chmod +x b", "chmod -x b"}, {"echo >c", "rm c"}, {"echo 0 >b", "echo 1 >b"},
	} {
		b.sh(t, scripts[0])
		_, err := b.apply(h, types.ApplyRequest{Expect: reviewed})
		wantError(t, err, fault.Conflict, "reviewed", "d/f")
		b.sh(t, scripts[1])
	}
	_, err := b.apply(h, types.ApplyRequest{Expect: reviewed[:12]})
	wantError(t, err, fault.Invalid, "64 digits")
	check()
	_, err = b.apply(h, types.ApplyRequest{Expect: reviewed})
	must(t, err)

	// A guest that rewrites its baseline passes any contents off as an undo, which no digest covers.
	b.sh(t, "echo 0 >b")
	_, reviewed = b.diff(t, false)
	b.sh(t, `cp ../store/contents ../honest; echo 7 >b; sed -i 6s/0/7/ ../store/contents`)
	_, err = b.apply(h, types.ApplyRequest{Expect: reviewed})
	wantError(t, err, fault.Conflict, "b would get contents that were not reviewed")
	b.sh(t, "echo 0 >b; cp ../honest ../store/contents")
	result, err := b.apply(h, types.ApplyRequest{Expect: reviewed})
	must(t, err)
	want(t, "the undo", listed(result.Changes), "modified b")
}

func TestPathsPickAsGitDoes(t *testing.T) {
	h := newHost(t, "git init -q")
	b := newBox(t, h)
	b.sh(t, `mkdir -p src/x srcs; touch a.go src/a.go src/x/b.go src/x/c.txt srcs/a.go 'star*' starry`)
	for _, paths := range [][]string{
		{"src"}, {"src/"}, {"./src/x", "a.go"}, {"*.go"}, {"src/*.txt"}, {":!src"}, {"src", ":^*.go"}, {"."}, {":/"},
		{":(exclude)src/x", "s*"}, {":(literal)star*"}, {"src/x/../a.go"}, {"[a-c].go"}, {"sr"}, {"a.go/"},
	} {
		result, err := b.apply(h, types.ApplyRequest{Paths: paths, DryRun: true})
		must(t, err)
		byGit := b.sh(t, "git ls-files -o -- '"+strings.Join(paths, "' '")+"'")
		want(
			t,
			fmt.Sprint(paths),
			strings.ReplaceAll(listed(result.Changes), "added ", ""),
			strings.ReplaceAll(byGit, "\n", ", "),
		)
		want(t, fmt.Sprint("a warning for ", paths), len(result.Warnings) > 0, byGit == "")
	}
	for _, path := range []string{"", "../a", "/a", ":(icase)a"} {
		_, err := b.apply(h, types.ApplyRequest{Paths: []string{path}})
		wantError(t, err, fault.Invalid, path)
	}
	b.wantApply(t, h, "added srcs/a.go", "srcs")
	b.sh(t, "rm -r src srcs sta*")
	b.wantApply(t, h, "added a.go", "a.go")
	b.wantApply(t, h, "deleted srcs/a.go")
}
