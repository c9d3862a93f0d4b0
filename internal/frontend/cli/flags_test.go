package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
)

// expectParsed takes the zero value to mean that the text is refused.
func expectParsed[T comparable](t *testing.T, parse func(string) (T, error), cases map[string]T) {
	t.Helper()
	var refused T
	for text, want := range cases {
		if got, err := parse(text); (err != nil) != (want == refused) || err == nil && got != want {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestFlagValues(t *testing.T) {
	expectParsed(t, parseDuration, map[string]time.Duration{
		"90": 90 * time.Second, "0.5": 500 * time.Millisecond, "1h30m": 90 * time.Minute, "2d": 48 * time.Hour,
		"": 0, "d": 0, "0": 0, "-1s": 0, "1h2d": 0, "200000d": 0, "soon": 0,
	})
	expectParsed(t, parsePublished, map[string]client.Port{
		"80": {
			Guest: 80,
		},
		"8080:80":               {Host: 8080, Guest: 80},
		"0:80":                  {Guest: 80},
		"127.0.0.1:8080:80/tcp": {Host: 8080, Guest: 80},
		"":                      {},
		"0":                     {},
		"80:":                   {},
		"x:80":                  {},
		"53/udp":                {},
		"0.0.0.0:80:80":         {},
		"65536":                 {},
	})
	expectParsed(t, parseSignal, map[string]int{"TERM": 15, "sigusr1": 10, "SYS": 31, "9": 9, "0": 0, "65": 0, "": 0})

	t.Chdir(t.TempDir())
	if err := os.Mkdir("at 10:30", 0o700); err != nil {
		t.Fatal(err)
	}
	expectParsed(t, parseCopy, map[string]client.Copy{
		".": {Dir: "."}, "src:/app": {Dir: "src", Guest: "/app"}, "at 10:30": {Dir: "at 10:30"},
		"at 10:30:/app": {Dir: "at 10:30", Guest: "/app"}, "": {}, ":/app": {}, "src:": {},
	})
}

func TestSplitPath(t *testing.T) {
	for text, want := range map[string][2]string{
		"web:dir/.": {"web", "dir/."}, "web:": {"web", "/workspace"}, "web:/a:b": {"web", "/a:b"},
		"./a:b": {"", "./a:b"}, "dir/a:b": {"", "dir/a:b"}, "file": {"", "file"},
	} {
		if sandbox, path := splitPath(text); [2]string{sandbox, path} != want {
			t.Errorf("%q gives %q and %q", text, sandbox, path)
		}
	}
}

func TestEnvironment(t *testing.T) {
	file := filepath.Join(t.TempDir(), ".env")
	if err := os.WriteFile(file, []byte("\ufeffexport A='from file'\r\n# note\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("MINE", "own")
	env, err := (&environment{
		assignments: []string{"A=x,y=z", "MINE", "KOSA8_NEVER_SET"}, files: []string{file},
	}).resolve()
	if want := []string{"A=from file", "A=x,y=z", "MINE=own"}; err != nil || !slices.Equal(env, want) {
		t.Errorf("got %q, %v", env, err)
	}
}

func FuzzArguments(f *testing.F) {
	for _, seed := range []string{"8080:80/tcp", "1.5d", "SIGTERM", "web:/a:b", "-ite A=b web --json -- x"} {
		f.Add(seed)
	}
	exec := new(app).execCommand()
	f.Fuzz(func(t *testing.T, text string) {
		if port, err := parsePublished(text); err == nil {
			if again, err := parsePublished(fmt.Sprintf("%d:%d", port.Host, port.Guest)); again != port || err != nil {
				t.Errorf("port %+v comes back as %+v, %v", port, again, err)
			}
		}
		if d, err := parseDuration(text); err == nil && d <= 0 {
			t.Errorf("duration %v", d)
		}
		if signal, err := parseSignal(text); err == nil && (signal < 1 || signal > 64) {
			t.Errorf("signal %d", signal)
		}
		if sandbox, path := splitPath(text); sandbox == "" && path != text || strings.Contains(sandbox, "/") {
			t.Errorf("path %q in %q", path, sandbox)
		}
		if asksForJSON(exec, strings.Fields(text)) && !strings.Contains(text, "--json") {
			t.Error("found --json where there is none")
		}
	})
}
