package workspace_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

func TestIgnoringAgreesWithGit(t *testing.T) {
	tree := files{}
	for _, folder := range []string{"", "a/", "a/a/", "a/b/", "b/", "b/a/b/"} {
		for _, name := range []string{"x", "x.o", "ab", "1", "x ", "#", "!", "]", "é"} {
			tree[folder+name] = ""
		}
	}
	c := copyIn(t, t.TempDir(), nil)
	git(t, tree.write(t, c.guest), "", "init", "-q")
	glob := rapid.SampledFrom(
		[]string{
			"a",
			"b",
			"x",
			"*",
			"**",
			"*.o",
			"?",
			"??",
			"a*",
			"*b",
			"[ab]",
			"[!a-w]",
			"[]x]",
			"[[:digit:]x]",
			"[a",
			"[a/b]",
			`x\ `,
			`\#`,
			`\!`,
			"#",
			`\`,
			"x**",
		},
	)
	rules := rapid.Custom(func(t *rapid.T) (text string) {
		for range rapid.IntRange(0, 4).Draw(t, "lines") {
			globs := rapid.SliceOfN(glob, 1, 3).Draw(t, "globs")
			// In a pattern with a slash, git reads this otherwise than its manual says.
			if slices.Contains(globs, "x**") {
				text += "x**\n"
				continue
			}
			text += rapid.SampledFrom([]string{"", "", "!", "/", "!/"}).Draw(t, "start") + strings.Join(globs, "/") +
				rapid.SampledFrom([]string{"\n", "/\n", "\r\n", "  \n"}).Draw(t, "end")
		}
		return text
	})
	paths := slices.Sorted(maps.Keys(tree))
	rapid.Check(t, func(t *rapid.T) {
		files{
			".gitignore":        rules.Draw(t, "top"),
			"a/.gitignore":      rules.Draw(t, "a"),
			".git/info/exclude": rules.Draw(t, "exclude"),
		}.write(t, c.guest)
		seen := strings.Split(
			strings.TrimSuffix(git(t, c.guest, "", "ls-files", "-z", "--others", "--exclude-standard"), "\x00"),
			"\x00",
		)
		for i, ignored := range workspace.Ignored(c.guest, paths) {
			if ignored == slices.Contains(seen, paths[i]) {
				t.Fatalf("%q: ignored is %v, and git disagrees", paths[i], ignored)
			}
		}
		if got, want := strings.ReplaceAll(c.list(t, false), "added ", ""), strings.Join(seen, ", "); got != want {
			t.Fatalf("got %s\nwant %s", got, want)
		}
	})
}

func TestTrackedFilesAreNeverIgnored(t *testing.T) {
	for _, format := range [][2]string{{"sha1", "2"}, {"sha1", "4"}, {"sha256", "2"}} {
		scratch := t.TempDir()
		host := files{
			".gitignore":             "dist\n*.lock",
			"dist/kept":              "",
			"dist/other":             "",
			"a.lock":                 "",
			strings.Repeat("b", 200): "",
		}.write(t, scratch+"/host")
		git(t, host, "", "init", "-q", "--object-format="+format[0])
		git(t, host, "", "add", "-f", ".", ":!dist/other", ":!a.lock")
		git(t, host, "", "add", "-f", "--intent-to-add", "a.lock")
		git(t, host, "", "update-index", "--index-version", format[1])
		c := copyIn(t, scratch, nil)
		files{"dist/kept": "2", "dist/other": "2", "dist/new": "", "a.lock": "2", "b.lock": ""}.write(t, c.guest)
		if got := c.list(t, false); got != "modified a.lock, modified dist/kept" {
			t.Errorf("%v: got %s", format, got)
		}
	}
}

func TestIgnoredFindsRepositoriesUnderARoot(t *testing.T) {
	root := files{"w/.git/HEAD": "", "w/.gitignore": "\ufeff*.o\nout/\n", "w/inner/.git/HEAD": ""}.write(t, t.TempDir())
	for path, want := range map[string]bool{
		"/w/a.o": true, "/w/out/gone/x": true, "/w/.git/index": true, "/w/inner/a.o": false, "/tmp/a.o": false,
		"w/a.c": false, "/": false,
	} {
		if got := workspace.Ignored(root, []string{path}); got[0] != want {
			t.Errorf("%s: got %v", path, got)
		}
	}
}
