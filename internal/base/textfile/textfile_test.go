package textfile

import (
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const sampleEnv = `# comment
PLAIN=first

export SPACED = a b  # note
URL=http://h/?a=b#frag
EMPTY= # note
COLOUR=#fff
DOUBLE="é \"q\" # \n$HOME\d" # note
SINGLE='a\n it'\''s'
KEY="one
# two"
INHERITED # a=b
UNSET
PLAIN=last
`

func savedForms(t *testing.T, text string) (forms []string) {
	for _, e := range []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM,
		unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		for _, end := range []string{"\n", "\r\n", "\r"} {
			form, err := e.NewEncoder().String(strings.ReplaceAll(text, "\n", end))
			if err != nil {
				t.Fatal(err)
			}
			forms = append(forms, form)
		}
	}
	return append(forms, strings.TrimSpace(text), "# caf\xe9\n"+text)
}

func TestEnvInEverySavedForm(t *testing.T) {
	want := []string{
		"PLAIN=last",
		"SPACED=a b",
		"URL=http://h/?a=b#frag",
		"EMPTY=",
		"COLOUR=#fff",
		"DOUBLE=é \"q\" # \n$HOME\\d",
		`SINGLE=a\n it's`,
		"KEY=one\n# two",
		"INHERITED=host",
	}
	for _, form := range savedForms(t, sampleEnv) {
		got, err := ParseEnv("f", strings.NewReader(form),
			func(name string) (string, bool) { return "host", name == "INHERITED" })
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%.20q: got %q, %v", form, got, err)
		}
	}
}

func TestVariantsInEverySavedForm(t *testing.T) {
	for _, form := range savedForms(t, "# ideas\n  make 'é #1' \n\n\"./a b\" # shell's\n") {
		if got, err := ParseVariants("f", strings.NewReader(form)); err != nil ||
			!slices.Equal(got, []string{"make 'é #1'", `"./a b" # shell's`}) {
			t.Errorf("%.20q: got %q, %v", form, got, err)
		}
	}
}

func TestErrorsNameTheLineAndKeepSecrets(t *testing.T) {
	for _, line := range []string{
		"=secret", "A: secret", "A B=secret", "A=\"secret\nB=1", "A='a'secret", "A=secret\xe9", "A=secret\x00",
		"A='\n#secret\xe9'", "A=“secret”",
	} {
		_, err := ParseEnv("f", strings.NewReader("OK='a\r\nb'\r\n"+line), nil)
		if fault.CodeOf(err) != fault.Invalid || !strings.HasPrefix(err.Error(), "f:3: ") ||
			strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v", line, err)
		}
	}
	for text, want := range map[string]string{
		"a\nb \\\nc": "f:2: ", "# none\n": "no commands", strings.Repeat("a", maxVariants<<20+1): "8 MiB",
	} {
		if _, err := ParseVariants("f", strings.NewReader(text)); fault.CodeOf(err) != fault.Invalid ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v", text, err)
		}
	}
}

func TestOtherEncodingsAreRefusedWithTheRemedy(t *testing.T) {
	forms := []string{"A=caf\xe9", "\xef\xbb\xbfA=caf\xe9", "\xff\xfeA\x00=\x00\x00\xd8b\x00", "\xff\xfeA\x00=\x00b"}
	for _, e := range []encoding.Encoding{
		utf32.UTF32(utf32.BigEndian, utf32.UseBOM), utf32.UTF32(utf32.LittleEndian, utf32.UseBOM),
		unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM),
	} {
		form, err := e.NewEncoder().String(sampleEnv)
		if err != nil {
			t.Fatal(err)
		}
		forms = append(forms, form)
	}
	for _, form := range forms {
		_, err := ParseEnv("f", strings.NewReader(form), nil)
		if fault.CodeOf(err) != fault.Invalid || !strings.HasSuffix(err.Error(), "save the file as UTF-8") {
			t.Errorf("%.20q: got %v", form, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sampleEnv)
	f.Add("\xff\xfeA\x00=\x001\x00")
	f.Fuzz(func(t *testing.T, text string) {
		variables, _ := ParseEnv("f", strings.NewReader(text), nil)
		for _, v := range variables {
			if strings.Index(v, "=") < 1 || strings.ContainsRune(v, 0) || !utf8.ValidString(v) {
				t.Fatalf("variable %q", v)
			}
		}
		commands, _ := ParseVariants("f", strings.NewReader(text))
		for _, c := range commands {
			if c == "" || strings.ContainsAny(c, "\x00\r\n") || !utf8.ValidString(c) {
				t.Fatalf("command %q", c)
			}
		}
	})
}
