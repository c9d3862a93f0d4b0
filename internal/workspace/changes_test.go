package workspace_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

func TestChangesAreListed(t *testing.T) {
	c := copyIn(t, t.TempDir(), files{
		".gitignore": "*.log\nbuild/\n", ".git/info/exclude": "local\n", "old.log": "", "build/a": "",
		"touched": "same", "disguised": "aaaa", "mode": "", "gone/f": "", "link": "-> a",
	})
	if got := c.list(t, true); got != "" {
		t.Fatalf("a fresh copy has changes: %s", got)
	}
	info, err := os.Stat(c.guest + "/disguised")
	must(t, err)
	must(t, os.WriteFile(c.guest+"/disguised", []byte("bbbb"), 0))
	must(t, os.Chtimes(c.guest+"/disguised", time.Time{}, info.ModTime()))
	must(t, os.Chmod(c.guest+"/mode", 0o600))
	for _, name := range []string{"gone", "old.log", "build"} {
		must(t, os.RemoveAll(c.guest+"/"+name))
	}
	files{
		"touched":        "same",
		"link":           "-> b",
		"local":          "",
		"sub/.gitignore": "!*.log",
		"sub/x.log":      "",
		".git/HEAD":      "",
		"other/.git":     "",
	}.write(t, c.guest)
	if got, want := c.list(t,
		false), "modified disguised, deleted gone/f, modified link, modified mode, added sub/.gitignore, "+
		"added sub/x.log"; got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
	if got, want := c.list(t,
		true), "deleted build/a, modified disguised, deleted gone/f, modified link, added local, modified mode, "+
		"deleted old.log, added sub/.gitignore, added sub/x.log"; got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestFilesOfTheImageAreNoChanges(t *testing.T) {
	scratch := t.TempDir()
	files{"d/theirs": "image", "both": "image"}.write(t, scratch+"/guest")
	c := copyIn(t, scratch, files{"d/ours": "host", "both": "host"})
	if got := c.list(t, true); got != "" {
		t.Errorf("got %s", got)
	}
}

// roundTrip checks that git apply and Apply both make the host's folder equal the guest's.
func roundTrip(t failer, c copied, original files) {
	t.Helper()
	set := c.changes(t)
	defer set.Close()
	before, after := describe(t, c.host), describe(t, c.guest)
	var text strings.Builder
	must(t, patch.Write(&text, set))
	viaGit := original.write(t, c.host+"-git")
	git(t, viaGit, text.String(), "apply", "--allow-empty")
	wantTree(t, viaGit, after)

	planned, err := set.Apply(c.host, workspace.ApplyOptions{DryRun: true})
	must(t, err)
	wantTree(t, c.host, before)
	for _, want := range [][]workspace.Change{set.Changes, nil} {
		written, err := set.Apply(c.host, workspace.ApplyOptions{})
		must(t, err)
		wantTree(t, c.host, after)
		if !slices.Equal(written, want) || !slices.Equal(planned, set.Changes) {
			t.Fatalf("planned %v and wrote %v, want %v", planned, written, want)
		}
	}
}

func TestRandomChangesRoundTrip(t *testing.T) {
	name := rapid.SampledFrom([]string{"a", "b", "c d", "é\"\\", "\t\n", "end ", "-x"})
	line := rapid.SampledFrom(
		[]string{"a\n", "b\n", "c\r\n", "\n", "-- x\n", "\\ y\n", "open", "\xff\n", "1\n2\n3\n4\n5\n6\n7\n"},
	)
	contents := rapid.Custom(func(t *rapid.T) string {
		start := rapid.SampledFrom([]string{"", "", "#!", "\x00", "-> x"}).Draw(t, "start")
		return start + strings.Join(rapid.SliceOfN(line, 0, 12).Draw(t, "lines"), "")
	})
	folder := rapid.Custom(func(t *rapid.T) files {
		f := files{}
		for _, top := range rapid.SliceOfDistinct(name, rapid.ID).Draw(t, "names") {
			inner := rapid.SliceOfN(name, 0, 2).Draw(t, "inner")
			f[strings.Join(append([]string{top}, inner...), "/")] = contents.Draw(t, "contents")
		}
		return f
	})
	top := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		scratch, err := os.MkdirTemp(top, "")
		must(t, err)
		before := folder.Draw(t, "before")
		c := copyIn(t, scratch, before)
		must(t, os.RemoveAll(c.guest))
		folder.Draw(t, "after").write(t, c.guest)
		roundTrip(t, c, before)
	})
}

func TestAwkwardChangesRoundTrip(t *testing.T) {
	var long, edited strings.Builder
	for i := range 3000 {
		fmt.Fprintln(&long, i)
		fmt.Fprintln(&edited, i+max(0, 1-i%11)*5000)
	}
	before := files{
		"long":       long.String(),
		"mode only":  "x",
		"empty gone": "",
		"emptied":    "x",
		"crlf":       "a\r\nb\r\n",
		"newline":    "a",
		"binary":     "\x00a",
	}
	c := copyIn(t, t.TempDir(), before)
	files{
		"long":         edited.String(),
		"empty new":    "",
		"space /empty": "",
		"emptied":      "",
		"crlf":         "a\r\nc\r\n",
		"newline":      "a\n",
		"binary":       "\x00" + long.String(),
		"huge":         strings.Repeat("line\n", 2<<20),
	}.write(t, c.guest)
	must(t, os.Chmod(c.guest+"/mode only", 0o755))
	must(t, os.Remove(c.guest+"/empty gone"))
	roundTrip(t, c, before)
}

func TestConflictsAreAllNamedAndNothingIsWritten(t *testing.T) {
	c := copyIn(t, t.TempDir(),
		files{"both": "1", "fine": "1", "same": "1", "deleted": "1", "missing": "1", "mode": "1", "was-dir/f": "1"})
	must(t, os.Remove(c.guest+"/deleted"))
	must(t, os.RemoveAll(c.guest+"/was-dir"))
	files{
		"both":    "2",
		"fine":    "2",
		"same":    "2",
		"added":   "2",
		"missing": "2",
		"mode":    "2",
		"was-dir": "2",
		"new/f":   "2",
	}.write(t, c.guest)
	files{"both": "3", "same": "2", "added": "3", "deleted": "3", "was-dir/mine": "3", "new": "3"}.write(t, c.host)
	must(t, os.Remove(c.host+"/missing"))
	must(t, os.Chmod(c.host+"/mode", 0o755))
	before, set := describe(t, c.host), c.changes(t)
	defer set.Close()
	for _, dryRun := range []bool{true, false} {
		_, err := set.Apply(c.host, workspace.ApplyOptions{DryRun: dryRun})
		wantCode(t, err, fault.Conflict)
		const want = "added, both, deleted, missing, mode, new/f, was-dir"
		if !strings.Contains(err.Error(), "after they were copied: "+want+"; ") {
			t.Errorf("got %v", err)
		}
		wantTree(t, c.host, before)
	}
}

func TestApplyKeepsPermissionsThatTheSandboxLeftAlone(t *testing.T) {
	c := copyIn(t, t.TempDir(), files{"edited": "1", "closed": "1"})
	files{"edited": "2"}.write(t, c.guest)
	must(t, os.Chmod(c.guest+"/closed", 0o600))
	must(t, os.Chmod(c.host+"/edited", 0o640))
	set := c.changes(t)
	defer set.Close()
	_, err := set.Apply(c.host, workspace.ApplyOptions{})
	must(t, err)
	wantTree(t, c.host, map[string]string{"edited": "-rw-r----- 2", "closed": "-rw------- 1"})
}

// additions is a change stream that adds empty files, or links for "name -> target".
func additions(entries ...string) []byte {
	stream := []byte("kosa8 changes\n\x01\x01")
	for _, entry := range entries {
		path, target, isLink := strings.Cut(entry, " -> ")
		mode := uint64(0o100644)
		if isLink {
			mode = 0o120777
		}
		stream = append(binary.AppendUvarint(append(stream, 1), uint64(len(path))), path+"\x00\x00"...)
		stream = append(binary.AppendUvarint(binary.AppendUvarint(stream, mode), uint64(len(target))), target...)
	}
	return append(stream, 0)
}

func apply(stream []byte, dir string) error {
	set, err := workspace.ReadChanges(bytes.NewReader(stream), workspace.Limits{Entries: 100, Bytes: 1 << 20})
	if err != nil {
		return err
	}
	defer set.Close()
	_, err = set.Apply(dir, workspace.ApplyOptions{})
	return err
}

func TestFailureMidwayLeavesTheFolderAsItWas(t *testing.T) {
	c := copyIn(t, t.TempDir(), files{"a": "1", "b/gone": "1"})
	must(t, os.RemoveAll(c.guest+"/b"))
	files{"a": "2", "b": "2", "c/d/e": "2"}.write(t, c.guest)
	stream := c.stream(t, workspace.ChangeOptions{Contents: true})
	// Under a new folder, this name is found to be too long only when its turn comes.
	last := additions("z/" + strings.Repeat("n", 300))
	stream = append(stream[:len(stream)-1], last[len(additions())-1:]...)
	before := describe(t, c.host)
	wantCode(t, apply(stream, c.host), fault.Invalid)
	wantTree(t, c.host, before)
}

var badChanges = map[string]fault.Code{
	"../outside/x":                  fault.Forbidden,
	"/x":                            fault.Forbidden,
	".git/hooks/x":                  fault.Forbidden,
	"a/.GIT/x":                      fault.Forbidden,
	"l -> .git,l/x":                 fault.Forbidden,
	"sub/bare/x":                    fault.Forbidden,
	"a,a":                           fault.Corrupt,
	"out/x":                         fault.Conflict,
	"hooks/x":                       fault.Conflict,
	"config":                        fault.Conflict,
	"sub":                           fault.Conflict,
	strings.Repeat("a,", 100) + "a": fault.Exhausted,
}

func TestApplyStaysInBounds(t *testing.T) {
	for entries, code := range badChanges {
		dst, check := guardedFolder(t)
		before := describe(t, dst)
		wantCode(t, apply(additions(strings.Split("fine,"+entries, ",")...), dst), code)
		wantTree(t, dst, before)
		check()
	}
}

func FuzzApply(f *testing.F) {
	for entries := range badChanges {
		f.Add(additions(strings.Split(entries, ",")...))
	}
	c := copyIn(f, f.TempDir(), files{"mine": "mine", "out": "-> ../outside"})
	must(f, os.Remove(c.guest+"/out"))
	files{"mine": "theirs", "out/secret": "x"}.write(f, c.guest)
	f.Add(c.stream(f, workspace.ChangeOptions{Contents: true}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		dst, check := guardedFolder(t)
		before := describe(t, dst)
		if apply(stream, dst) != nil {
			wantTree(t, dst, before)
		}
		check()
	})
}

func TestBrokenChangeStreamsAreNamed(t *testing.T) {
	dir, whole := t.TempDir(), additions("a", "b -> c")
	for length := range whole {
		wantCode(t, apply(whole[:length], dir), fault.Corrupt)
	}
	wantCode(t, apply([]byte("kosa8 changes\n\x02"), dir), fault.Incompatible)
	wantCode(t, apply([]byte("kosa8 changes\n\x01\x00\x00"), dir), fault.Invalid)

	empty, err := os.OpenRoot(dir)
	must(t, err)
	defer empty.Close()
	var stream bytes.Buffer
	wantCode(t, workspace.WriteChanges(&stream, dir, empty, workspace.ChangeOptions{}), fault.NotFound)
	wantCode(t, apply(stream.Bytes(), dir), fault.NotFound)
}

func TestWithoutABaselineEverythingIsAdded(t *testing.T) {
	guest, host := files{"a": "1", "d/link": "-> ../a"}.write(t, t.TempDir()), t.TempDir()
	var stream bytes.Buffer
	must(t, workspace.WriteChanges(&stream, guest, nil, workspace.ChangeOptions{Contents: true}))
	must(t, apply(stream.Bytes(), host))
	wantTree(t, host, describe(t, guest))
}
