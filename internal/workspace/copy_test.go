package workspace_test

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

func TestCopyKeepsModesLinksAndTimes(t *testing.T) {
	src := files{
		"run":                                 "#!",
		"d/a":                                 "text",
		"d/link":                              "-> /nowhere",
		"caf\xe9\n" + strings.Repeat("世", 60): "",
	}.write(t, t.TempDir())
	must(t, os.Link(src+"/d/a", src+"/twin"))
	must(t, os.Chmod(src+"/run", 0o751|fs.ModeSetuid))
	must(t, os.Chmod(src+"/d", 0o710))
	must(t, os.Chtimes(src+"/d/a", time.Time{}, time.Unix(1e9, 123456789)))
	want := describe(t, src)
	must(t, syscall.Mkfifo(src+"/pipe", 0o600))

	guest, back := t.TempDir()+"/a/b", t.TempDir()+"/back"
	must(
		t,
		workspace.Unpack(pack(t, src), guest,
			workspace.UnpackOptions{Parents: true, Owner: &workspace.Owner{UID: os.Getuid(), GID: os.Getgid()}}),
	)
	wantTree(t, guest, want)
	_, err := workspace.Receive(pack(t, guest), guest, back, workspace.Limits{})
	must(t, err)
	for name := range want {
		before, err := os.Lstat(src + "/" + name)
		must(t, err)
		after, err := os.Lstat(back + "/" + name)
		must(t, err)
		if after.Mode() != before.Mode()&^fs.ModeSetuid || !after.ModTime().Equal(before.ModTime()) {
			t.Errorf("%q: %v %v became %v %v", name, before.Mode(), before.ModTime(), after.Mode(), after.ModTime())
		}
	}
	a, _ := os.Stat(back + "/d/a")
	twin, _ := os.Stat(back + "/twin")
	if !os.SameFile(a, twin) {
		t.Error("the hard link became a copy")
	}
}

func TestDestinationsFollowDockerCp(t *testing.T) {
	from := files{"f": "new", "d/f": "new", "link": "-> d"}.write(t, t.TempDir())
	for _, c := range []struct {
		src, dst, lands string
		code            fault.Code
	}{
		{"f", "name", "name", ""}, {"f", "file", "file", ""}, {"f", "dir", "dir/f", ""}, {"f", "to-dir", "dir/f", ""},
		{"f", "to-file", "file", ""},
		{"d", "name", "name/f", ""}, {"d/", "name/", "name/f", ""}, {"d", "dir", "dir/d/f", ""},
		{"d/.", "dir", "dir/f", ""}, {"d/.", "name", "name/f", ""}, {"link/", "dir", "dir/link/f", ""},
		{"f", "name/", "", fault.NotFound}, {"d", "no/name", "", fault.NotFound}, {"d", "file", "", fault.Invalid},
		{"f", "file/", "", fault.Invalid},
	} {
		t.Run(c.src+" to "+c.dst, func(t *testing.T) {
			to := files{"file": "old", "dir/other": "", "to-dir": "-> dir", "to-file": "-> file"}.write(t, t.TempDir())
			before := describe(t, to)
			_, err := workspace.Receive(pack(t, from+"/"+c.src), c.src, to+"/"+c.dst, workspace.Limits{})
			wantCode(t, err, c.code)
			if err != nil {
				wantTree(t, to, before)
			} else if got := describe(t, to); got[c.lands] != "-rw-r--r-- new" {
				t.Errorf("the folder holds %q", got)
			}
		})
	}
	wantCode(t, workspace.Pack(&bytes.Buffer{}, from+"/missing"), fault.NotFound)
}

// archive takes "folder/", "link -> target", "hard => target" and "file".
func archive(t failer, entries ...string) *bytes.Buffer {
	var stream bytes.Buffer
	out := tar.NewWriter(&stream)
	for _, entry := range entries {
		header := &tar.Header{Name: entry, Mode: 0o755}
		if name, target, ok := strings.Cut(entry, " -> "); ok {
			header.Typeflag, header.Name, header.Linkname = tar.TypeSymlink, name, target
		} else if name, target, ok := strings.Cut(entry, " => "); ok {
			header.Typeflag, header.Name, header.Linkname = tar.TypeLink, name, target
		}
		if out.WriteHeader(header) != nil {
			break
		}
	}
	must(t, out.Close())
	return &stream
}

// guardedFolder returns a destination with links that lead out of it and into
// its repositories, and a check that nothing out of bounds has changed.
func guardedFolder(t *testing.T) (dst string, check func()) {
	top := files{
		"outside/secret": "secret", "dst/.git/config": "config", "dst/.git/hooks/hook": "", "dst/mine": "mine",
		"dst/out": "-> ../outside", "dst/hooks": "-> .git/hooks", "dst/config": "-> .git/config",
		"dst/sub/.git": "gitdir: ./bare\n", "dst/sub/bare/config": "config",
	}.write(t, t.TempDir())
	must(t, os.Link(top+"/outside/secret", top+"/dst/shared"))
	outOfBounds := func() map[string]string {
		all := describe(t, top)
		maps.DeleteFunc(all, func(path, _ string) bool {
			return strings.HasPrefix(path, "dst/") && !strings.Contains(strings.ToLower(path)+"/", "/.git/") &&
				!strings.HasPrefix(path, "dst/sub/bare/")
		})
		return all
	}
	before := outOfBounds()
	return top + "/dst", func() {
		t.Helper()
		if after := outOfBounds(); !maps.Equal(before, after) {
			t.Fatalf("%q became %q", before, after)
		}
	}
}

var badArchives = map[string]fault.Code{
	"../outside/x": fault.Forbidden, "a/../../x": fault.Forbidden, "/x": fault.Forbidden,
	"out/x": fault.Invalid, "hooks/x": fault.Invalid, "hooks/": fault.Invalid, "sub": fault.Invalid, ".": fault.Invalid,
	"l -> ../outside,l/x": fault.Invalid, "l -> .git,l/x": fault.Invalid, "d/,d -> .git,d/x": fault.Invalid,
	"h => ../outside/secret": fault.Forbidden, "h => mine": fault.Forbidden, "h => hooks/hook": fault.Forbidden,
	"f,f -> .git/config,h => f": fault.Forbidden, "sub/bare/config": fault.Forbidden,
	strings.Repeat("d/", 300) + "f": fault.Exhausted,
	// These replace the name, or are left out.
	"config,shared,h => shared,h => shared": "", ".git/config,.GIT/x,a/.git,h => .git/config": "",
}

func TestReceiveStaysInBounds(t *testing.T) {
	for entries, code := range badArchives {
		t.Run(entries[:min(len(entries), 40)], func(t *testing.T) {
			dst, check := guardedFolder(t)
			_, err := workspace.Receive(
				archive(t, strings.Split("./,"+entries, ",")...),
				"/w/.",
				dst,
				workspace.Limits{},
			)
			wantCode(t, err, code)
			check()
		})
	}
}

func FuzzReceive(f *testing.F) {
	for entries := range badArchives {
		f.Add("./,"+entries, false)
	}
	f.Add(archive(f, "./", "d/", "d/f").String(), true)
	f.Fuzz(func(t *testing.T, input string, raw bool) {
		dst, check := guardedFolder(t)
		if !raw {
			input = archive(t, strings.Split(input, ",")...).String()
		}
		_, _ = workspace.Receive(strings.NewReader(input), ".", dst, workspace.Limits{Entries: 100, Bytes: 1 << 20})
		check()
	})
}

func TestReceiveTakesOnlyWhatWasAskedFor(t *testing.T) {
	dst := t.TempDir()
	for src, entries := range map[string][]string{"log": {".profile"}, "dir": {"./", "x"}, ".git": {".git/"}} {
		_, err := workspace.Receive(archive(t, entries...), src, dst, workspace.Limits{})
		wantCode(t, err, fault.Forbidden)
	}
	wantTree(t, dst, nil)
	_, err := workspace.Receive(archive(t, "log", "logs"), "log", dst+"/saved", workspace.Limits{})
	wantCode(t, err, fault.Forbidden)
}

func TestReceiveLeavesOutEverySpellingOfGit(t *testing.T) {
	names := []string{".git", "a/.Git", ".g\u200cit", "GIT~1", ".git. ", ".git::$INDEX_ALLOCATION"}
	entries := []string{"./", ".gitignore"}
	for _, name := range names {
		entries = append(entries, name+"/", name+"/config")
	}
	dst := t.TempDir()
	skipped, err := workspace.Receive(archive(t, entries...), ".", dst, workspace.Limits{})
	if err != nil || !slices.Equal(skipped, names) {
		t.Errorf("skipped %q, %v", skipped, err)
	}
	wantTree(t, dst, map[string]string{".gitignore": "-rwxr-xr-x "})
}

func TestReceiveKeepsToLimits(t *testing.T) {
	src := files{"a": "12345", "b": "12345"}.write(t, t.TempDir())
	for limits, code := range map[workspace.Limits]fault.Code{
		{Entries: 2}: fault.Exhausted, {Bytes: 9}: fault.Exhausted, {Entries: 3, Bytes: 10}: "",
	} {
		_, err := workspace.Receive(pack(t, src), src, t.TempDir(), limits)
		wantCode(t, err, code)
	}
}

func TestCutStreamIsAnErrorAndSpoilsNoFile(t *testing.T) {
	contents := strings.Repeat("x", 2000)
	whole := pack(t, files{"f": contents}.write(t, t.TempDir())+"/f").Bytes()
	for length := 0; length < len(whole); length += 256 {
		dst := files{"f": "old"}.write(t, t.TempDir())
		_, err := workspace.Receive(bytes.NewReader(whole[:length]), "f", dst, workspace.Limits{})
		wantCode(t, err, fault.Corrupt)
		if got := describe(t, dst); len(got) != 1 ||
			got["f"] != "-rw-r--r-- old" && got["f"] != "-rw-r--r-- "+contents {
			t.Fatalf("cut at %d, the folder holds %q", length, got)
		}
	}
}
