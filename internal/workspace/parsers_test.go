package workspace

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzPattern(f *testing.F) {
	f.Add("a/**/[[:alpha:]x-z]*\\ \n!b", "a/b/c ")
	f.Add(strings.Repeat("*a", 50)+"b", strings.Repeat("a", 200))
	f.Fuzz(func(t *testing.T, text, path string) {
		if path == "" {
			return
		}
		// Whatever the lines before it, the last decides.
		for last, want := range map[string]bool{"\n*": true, "\n!*": false} {
			rules := ignoreRules{patterns: parsePatterns([]byte(text+last), "")}
			if rules.matches(path, false) != want {
				t.Fatalf("%q did not decide", last)
			}
		}
		for _, p := range parsePatterns([]byte(text), "") {
			if names := strings.Split(path, "/"); p.matches(names, false) && !p.matches(names, true) {
				t.Fatalf("%v matches a file but not a folder", p)
			}
		}
	})
}

func FuzzGitIndex(f *testing.F) {
	f.Add(
		[]byte(
			"DIRC\x00\x00\x00\x02\x00\x00\x00\x01" + strings.Repeat("\x00", 61) + "\x02ab" + strings.Repeat("\x00", 30),
		),
	)
	f.Add(
		[]byte(
			"DIRC\x00\x00\x00\x04\x00\x00\x00\x01" + strings.Repeat(
				"\x00",
				61,
			) + "\x02\x00ab" + strings.Repeat("\x00", 30),
		),
	)
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, _ := ParseGitIndex(data)
		for _, entry := range entries {
			if path := entry.Path; len(path) > maxPathLength || strings.ContainsRune(path, 0) {
				t.Fatalf("got %q", path)
			}
		}
	})
}

func FuzzBaseline(f *testing.F) {
	f.Add([]byte(baselineFormat.magic + "\x01\x01\x00\x01\x02\x03\x04\x05\x03a/b\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		d := newDecoder(bytes.NewReader(data), baselineFormat)
		d.about()
		top, err := d.originals()
		for name := range top.children {
			if err == nil && checkPath(name) != nil {
				t.Fatalf("took the name %q", name)
			}
		}
	})
}
