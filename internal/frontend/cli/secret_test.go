package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSecretSet(t *testing.T) {
	serve(t)
	t.Setenv("KEY", "from-the-environment")
	stored := func() string {
		data, _ := os.ReadFile(filepath.Join(os.Getenv("KOSA8_HOME"), "secrets", "secrets.json"))
		return string(data)
	}
	var shown strings.Builder
	for input, want := range map[string]string{
		"": "from-the-environment", "piped\n": "piped", "\ufeff windows \r\n\r\n": "windows",
		"\xff\xfew\x00i\x00d\x00e\x00\r\x00\n\x00": "wide",
	} {
		status := Run(t.Context(), []string{"secret", "set", "KEY", "--host", "a.test", "--json"},
			Streams{strings.NewReader(input), &shown, &shown})
		if status != 0 || !strings.Contains(stored(), `"value":"`+want+`"`) {
			t.Errorf("%q: status %d\n%s", input, status, &shown)
		}
	}
	for _, args := range [][]string{{"KEY", "typed-by-mistake"}, {"KEY=typed-by-mistake"}, {"UNSET"}} {
		if r := kosa8(t, append([]string{"secret", "set", "--host=a.test"}, args...)...); r.status != statusUsage {
			t.Errorf("%q gave %+v", args, r)
		} else {
			shown.WriteString(r.stderr)
		}
	}
	listed := kosa8(t, "secret", "ls").stdout
	log, _ := os.ReadFile(filepath.Join(os.Getenv("KOSA8_HOME"), "daemon.log"))
	for _, value := range []string{"from-the-environment", "windows", "wide", "typed-by-mistake"} {
		if strings.Contains(shown.String()+listed+string(log), value) {
			t.Errorf("%s was shown or logged", value)
		}
	}
	if kosa8(t, "secret", "rm", "KEY"); !strings.Contains(listed, "a.test:443") || strings.Contains(stored(), `"KEY"`) {
		t.Errorf("got %q", listed)
	}
}
