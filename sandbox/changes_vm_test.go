//go:build vm

package sandbox

import (
	"archive/tar"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func wantListed(t *testing.T, changes []Change, want string) {
	t.Helper()
	var words []string
	for _, c := range changes {
		words = append(words, c.Change+" "+c.Path)
	}
	if got := strings.Join(words, ", "); got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}

// A hostFolder is a user's, with one-line files.
type hostFolder struct {
	*testing.T
	dir string
}

func newHostFolder(t *testing.T) hostFolder {
	return hostFolder{t, projectDir(t, map[string]string{"a": "0\n", "b": "0\n"})}
}

func (h hostFolder) apply(s *Sandbox, want string) {
	h.Helper()
	wantListed(h.T, get(s.Apply(h.Context(), h.dir, ApplyOptions{}))(h), want)
}

func (h hostFolder) sync(s *Sandbox, want string) {
	h.Helper()
	wantListed(h.T, get(s.Sync(h.Context(), "", SyncOptions{}))(h).Changes, want)
}

func (h hostFolder) write(name, text string) {
	must(h, os.WriteFile(filepath.Join(h.dir, name), []byte(text+"\n"), 0o644))
}

func (h hostFolder) want(name, text string) {
	h.Helper()
	if got := string(get(os.ReadFile(filepath.Join(h.dir, name)))(h)); got != text+"\n" {
		h.Fatalf("%s holds %q, want %q", name, got, text)
	}
}

func TestVMApplyRemembersAcrossRewindsPromotesAndRestarts(t *testing.T) {
	h, home, ctx := newHostFolder(t), newHome(t), t.Context()
	m := openManager(t, home)
	s := get(m.Create(ctx, "line", testConfig(Config{Copy: []Copy{{Dir: h.dir}}})))(t)
	get(s.Checkpoint(ctx, CheckpointOptions{Label: "start"}))(t)
	sh(t, s, "echo 1 >a; echo 1 >new")
	h.apply(s, "modified a, added new")
	get(s.Rewind(ctx, "start"))(t)
	h.apply(s, "modified a, deleted new")
	h.want("a", "0")

	sh(t, s, "echo 2 >a")
	h.apply(s, "modified a")
	result := get(
		s.Explore(ctx, []Candidate{{Command: "echo 3 >>a"}, {Command: "false"}}, ExploreOptions{Promote: true}),
	)(
		t,
	)
	if best := result.Best(); best.LinesAdded == nil || *best.LinesAdded != 1 || *best.LinesRemoved != 0 {
		t.Errorf("the winner's lines are not its own: %+v", best)
	}
	must(t, m.Close())
	m = openManager(t, home)
	s = get(m.Get("line"))(t)
	h.apply(s, "modified a")
	h.want("a", "2\n3")

	// A rewind takes a sync back too, and must not pass for an undo of what the user wrote.
	h.write("b", "mine")
	h.sync(s, "modified b")
	sh(t, s, "echo more >>b")
	h.apply(s, "modified b")
	get(s.Rewind(ctx, promotionLabel))(t)
	h.apply(s, "modified a")
	h.want("b", "mine\nmore")
	h.sync(s, "modified b")

	removeAll(m)
	if left := m.ledgers.Lines(); left != nil {
		t.Errorf("the ledgers of %v outlived their sandboxes", left)
	}
}

func TestVMApplyTellsAnAncestorsWorkFromASiblings(t *testing.T) {
	h := newHostFolder(t)
	parent := create(t, "parent", Config{Copy: []Copy{{Dir: h.dir}}})
	sh(t, parent, "echo parent >a; mkdir old; echo >old/f; sleep 0.5") // a file's time is only so exact
	children := fork(t, parent, 3)
	first, second, third := children[0], children[1], children[2]

	// The host gets the parent's version only after the fork, and it is still the children's own past.
	h.apply(parent, "modified a, added old/f")
	sh(t, first, "echo first >a; mv old moved")
	h.apply(first, "modified a, added moved/f, deleted old/f")
	sh(t, second, "echo second >b")
	h.apply(second, "modified b")
	h.apply(parent, "")
	h.want("a", "first")
	h.want("moved/f", "")

	sh(t, third, "echo third >a")
	wantCode(t, errorOf(third.Apply(t.Context(), h.dir, ApplyOptions{})), fault.Conflict)
	grandchild := fork(t, first, 1)[0]
	sh(t, grandchild, "echo 0 >a")
	h.apply(grandchild, "modified a")
	h.apply(second, "")
	h.want("a", "0")
}

func TestVMSyncNeedsNoCopy(t *testing.T) {
	h, ctx := newHostFolder(t), t.Context()
	s := create(t, "empty", Config{})
	wantCode(t, errorOf(s.Sync(ctx, "", SyncOptions{})), fault.Invalid)
	wantListed(t, get(s.Sync(ctx, h.dir, SyncOptions{Exclude: []string{"b"}}))(t).Changes, "added a")
	child := fork(t, s, 1)[0]
	h.write("a", "1")
	h.write("b", "1")
	h.sync(child, "modified a")
	wantListed(t, get(child.Diff(ctx, DiffOptions{}))(t), "")

	// A snapshot keeps what is excluded, but does not choose the folder.
	get(s.Snapshot(ctx, "synced"))(t)
	defer func() { must(t, manager(t).RemoveSnapshot("synced")) }()
	restored := get(manager(t).Restore(ctx, "synced", "restored", RestoreOptions{}))(t)
	wantCode(t, errorOf(restored.Sync(ctx, "", SyncOptions{})), fault.Invalid)
	wantListed(t, get(restored.Sync(ctx, h.dir, SyncOptions{}))(t).Changes, "modified a")
}

func TestVMSyncKeepsTheImagesFilesAndGivesTheRestToItsUser(t *testing.T) {
	h := newHostFolder(t)
	ref := testimage.Build(t, "", image.Config{User: "1234:5678"}, []testimage.File{
		{Header: tar.Header{Name: "bin/sh", Mode: 0o755}, Body: string(get(os.ReadFile(vmtest.Busybox(t)))(t))},
		{Header: tar.Header{Name: "workspace/theirs", Mode: 0o644}},
	})
	s := create(t, "user", Config{Image: ref, Copy: []Copy{{Dir: h.dir}}})
	must(t, errors.Join(os.Remove(h.dir+"/b"), os.Mkdir(h.dir+"/new", 0o755)))
	h.write("a", "1")
	h.write("new/f", "1")
	h.sync(s, "modified a, deleted b, added new/f")
	expect(t, s, "for f in * new/f; do [ -O $f -a -G $f ] && printf '%s ' $f; done", "a new theirs new/f")
}
