//go:build vm

package guest_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

func TestVMReadAndWriteFiles(t *testing.T) {
	b := newBox(t)
	big := strings.Repeat("\x00\xffdata", 50_000)
	b.must(b.WriteFile(b.ctx, "", "new/deep/file", 0, strings.NewReader(big)))
	var got bytes.Buffer
	b.must(b.ReadFile(b.ctx, "", "/workspace/new/deep/file", &got))
	info, err := b.Stat(b.ctx, "", "new/deep/file")
	if err != nil || got.String() != big || info.Size != int64(len(big)) || info.Mode != 0o644 {
		t.Errorf("read back %d bytes, and %+v, %v", got.Len(), info, err)
	}

	b.sh("echo old >/script; chmod 750 /script; chown 5:6 /script; ln -s /script link; mkfifo fifo")
	b.must(b.WriteFile(b.ctx, "", "link", 0, strings.NewReader("new")))
	b.must(b.WriteFile(b.ctx, "", "/etc/hosts", 0, strings.NewReader("10.0.0.1 db\n")))
	broken := errors.New("broken source")
	if err := b.WriteFile(
		b.ctx,
		"",
		"link",
		0,
		io.MultiReader(strings.NewReader("part"), iotest.ErrReader(broken)),
	); !errors.Is(
		err,
		broken,
	) {
		t.Errorf("a failed source gave %v", err)
	}
	b.until("! ls /.kosa8-*")
	b.expect("stat -c '%a %u %g' /script; readlink link; cat /etc/hosts /script", "750 5 6\n/script\n10.0.0.1 db\nnew")

	b.refused(b.ReadFile(b.ctx, "", "missing", io.Discard), fault.NotFound)
	b.refused(b.ReadFile(b.ctx, "", "fifo", io.Discard), fault.Invalid)
	b.refused(b.ReadFile(b.ctx, "", "/dev/zero", io.Discard), fault.Invalid)
	b.refused(b.WriteFile(b.ctx, "", "new", 0, &endless{}), fault.Invalid)
	b.refused(b.WriteFile(b.ctx, "", "/run/kosa8/identity", 0, nil), fault.Forbidden)
}

func (b *box) diff() string {
	b.t.Helper()
	var stream bytes.Buffer
	b.must(b.Diff(b.ctx, guest.DiffOptions{Contents: true}, &stream))
	set, err := workspace.ReadChanges(&stream, workspace.Limits{})
	b.must(err)
	defer set.Close()
	var lines []string
	for _, change := range set.Changes {
		lines = append(lines, fmt.Sprint(change.Kind, " ", change.Path))
	}
	return strings.Join(lines, ", ")
}

func TestVMCopyAndDiff(t *testing.T) {
	b := newBox(t)
	b.sh("touch early")
	if got := b.diff(); got != "added early" {
		t.Errorf("with no baseline the diff is %q", got)
	}

	src, then := t.TempDir(), time.Unix(1_600_000_000, 5)
	b.must(errors.Join(
		os.WriteFile(filepath.Join(src, "tool"), []byte("tool\n"), 0o751),
		os.Chtimes(filepath.Join(src, "tool"), then, then),
		os.WriteFile(filepath.Join(src, "a"), []byte("a\n"), 0o644),
		os.WriteFile(filepath.Join(src, "b"), []byte("b\n"), 0o644),
		os.WriteFile(
			filepath.Join(src, ".gitignore"),
			[]byte("*.log\n"),
			0o644,
		),
		os.Symlink("tool", filepath.Join(src, "link")),
	))
	var archive bytes.Buffer
	b.must(workspace.Pack(&archive, workspace.Contents(src)))
	b.must(b.CopyIn(b.ctx, "", "/opt/my/app", &archive, guest.CopyOptions{Parents: true, Baseline: true}))
	b.expect(
		"cd /opt/my/app; stat -c '%a %Y' tool; readlink link; echo more >>a; rm b; touch c x.log",
		"751 1600000000\ntool",
	)
	if got, want := b.diff(), "modified a, deleted b, added c"; got != want {
		t.Errorf("the diff is %q, want %q", got, want)
	}

	dst := t.TempDir()
	archive.Reset()
	b.must(b.CopyOut(b.ctx, "", "/opt/my/app/.", &archive))
	_, err := workspace.Receive(&archive, "/opt/my/app/.", dst, workspace.Limits{})
	b.must(err)
	info, err := os.Stat(filepath.Join(dst, "link"))
	if err != nil || info.Mode() != 0o751 || !info.ModTime().Equal(then) {
		t.Errorf("the file came back as %v, %v", info, err)
	}
	b.refused(b.CopyOut(b.ctx, "", "missing", io.Discard), fault.NotFound)
}

func TestVMWorkspaceStartsAsInTheImage(t *testing.T) {
	b := forkOf(t, templates(t).booted, guest.Wake{})
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: guest.MainContainer}), fault.WrongState)
	b.must(b.Mount(b.ctx))
	b.must(b.StartContainer(b.ctx, guest.Container{ID: guest.MainContainer, Slot: lastSlot, User: "1000"}))
	b.expect("read line <seed; echo $line; echo >>seed; : >new", "from the image")
	if got, want := b.diff(), "added new, modified seed"; got != want {
		t.Errorf("the diff is %q, want %q", got, want)
	}
}

func (b *box) changes(container string, limit int) (lines []string, truncated bool) {
	b.t.Helper()
	changes, truncated, err := b.Changes(b.ctx, container, limit)
	b.must(err)
	for _, c := range changes {
		line := c.Kind + " " + c.Path
		if c.Ignored {
			line += " (ignored)"
		}
		lines = append(lines, line)
	}
	return lines, truncated
}

func TestVMChanges(t *testing.T) {
	parent := newBox(t)
	parent.sh(`echo build/ >.gitignore; mkdir -p build moved/sub gone/sub /opt; mknod /opt/.keep p
		touch same opened edited replaced removed renamed moded moved/sub/f moved/dropped gone/sub/f /opt/before`)
	_, _, err := parent.Changes(parent.ctx, "", 10)
	parent.refused(err, fault.WrongState)

	b := parent.fork(guest.Wake{TrackChanges: true})
	if got, truncated := b.changes("", 10); len(got) > 0 || truncated {
		t.Errorf("a new fork has changed %q", got)
	}
	b.sh(
		`cat same; : 3>>opened; echo x >>edited; echo x >tmp; mv tmp replaced; echo x >tmp; mv tmp fresh; ` +
			`rm removed; mv renamed renamed2
		chmod +x moded; touch brief; rm brief; touch build/out; rm moved/dropped; mv moved moved2; ` +
			`touch moved2/sub/g; rm -r gone
		mkdir -p stage/x; touch stage/x/f; mv stage placed; echo x >>/opt/before; touch /opt/after /dev/shm/unseen
		echo '#' >>/etc/group; rm /fixture-file; rm -r /fixture`,
	)
	b.must(b.WriteFile(b.ctx, "", "written", 0, nil))
	want := []string{
		"modified edited",
		"added fresh",
		"deleted gone/sub/f",
		"modified moded",
		"deleted moved/dropped",
		"deleted moved/sub/f",
		"added moved2/sub/f",
		"added moved2/sub/g",
		"added placed/x/f",
		"deleted removed",
		"deleted renamed",
		"added renamed2",
		"modified replaced",
		"added written",
		"modified /etc/group",
		"deleted /fixture-file",
		"deleted /fixture/sub/file",
		"added /opt/after",
		"modified /opt/before",
		"added build/out (ignored)",
	}
	if got, truncated := b.changes("", 100); !slices.Equal(got, want) || truncated {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	if got, truncated := b.changes("", 3); !slices.Equal(got, want[:3]) || !truncated {
		t.Errorf("with a limit of 3: %q, %v", got, truncated)
	}

	grandchild := b.fork(guest.Wake{TrackChanges: true})
	grandchild.must(grandchild.StartContainer(b.ctx, guest.Container{ID: "fresh"}))
	grandchild.sh("touch /elsewhere")
	grandchild.shIn("fresh", "touch /here; rm fresh")
	if got, _ := grandchild.changes("fresh", 10); !slices.Equal(got, []string{"deleted fresh", "added /here"}) {
		t.Errorf("a fork's new container has changed %q", got)
	}
	grandchild.must(grandchild.StopTracking(b.ctx))
	_, _, err = grandchild.Changes(b.ctx, "", 10)
	b.refused(err, fault.WrongState)
}
