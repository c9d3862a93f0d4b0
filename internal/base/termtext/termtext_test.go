package termtext

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestTextIsMadeSafe(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{Line("héllo 世界"), "héllo 世界"},
		{Line("\x1b[1;31mred\x1b[0m"), "red"},
		{Line("a\x1b]0;title\ab\x1b]8;;x\x1b\\c"), "abc"},
		{Line("a\x1b]open"), `a\x1b]open`},
		{Line("a\nb\r\x9b\u009b\u202e"), `a\nb\r\x9b\u009b\u202e`},
		{Block("a\r\n\tb\rc"), "a\n\tb\\rc"},
		{Cell(" a\r\n\tb ", 9), "a b"},
		{Cell("世界世界", 3), "世界…"},
		{Name("a b/é"), "a b/é"},
		{Name("a\x1b[0m"), `"a\x1b[0m"`},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}

func FuzzSafeText(f *testing.F) {
	f.Add("\x1b\x1b[0m[31m\u202e\xc2\x1b[m\x9b\x1b]")
	f.Fuzz(func(t *testing.T, s string) {
		for _, out := range []string{
			Line(s), Cell(s, 20), Name(s), strings.NewReplacer("\n", "", "\t", "").Replace(Block(s)),
		} {
			if !utf8.ValidString(out) ||
				strings.ContainsFunc(
					out,
					func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) },
				) {
				t.Fatalf("%q became %q", s, out)
			}
		}
	})
}

func FuzzTail(f *testing.F) {
	f.Add("añb世界🙂 and more 世界", uint8(5), uint8(2))
	f.Add("\xffa\xffa\xff", uint8(4), uint8(0))
	f.Add("short", uint8(5), uint8(9))
	f.Fuzz(func(t *testing.T, s string, limit, step uint8) {
		tail := NewTail(int(limit))
		for rest := s; rest != ""; {
			n, _ := tail.Write([]byte(rest[:min(len(rest), int(step)+1)]))
			rest = rest[n:]
		}
		got := tail.String()
		if len(got) > int(limit) || !utf8.ValidString(got) || tail.Truncated() != (len(s) > int(limit)) {
			t.Fatalf("got %q, truncated %v", got, tail.Truncated())
		}
		if utf8.ValidString(s) && (!strings.HasSuffix(s, got) || len(got) <= min(len(s), int(limit))-utf8.UTFMax) {
			t.Fatalf("%q is not the end of %q", got, s)
		}
	})
}
