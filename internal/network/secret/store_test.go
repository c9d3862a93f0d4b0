package secret

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestBadSecretsAreRefusedWithoutQuotingTheValue(t *testing.T) {
	const value = "sk-hidden"
	s := open(t, t.TempDir())
	for _, c := range [][]string{
		{value, value, "a.test"}, {"KEY", value + "\r\nHost: b", "a.test"}, {"KEY", " ", "a.test"}, {"KEY", value},
		{"KEY", strings.Repeat(value, 2000), "a.test"}, {"KEY", value, "https://a.test"}, {"KEY", value, "*.a.test"},
		{"KEY", value, "a.test:0"}, {"KEY", value, "localhost:1"}, {"KEY", value, "127.0.0.1"}, {"KEY", value, "1.2.3"},
	} {
		if _, err := s.Set(
			c[0],
			c[1],
			c[2:],
		); fault.CodeOf(err) != fault.Invalid ||
			strings.Contains(err.Error(), value) {
			t.Errorf("%.40q gave %v", c, err)
		}
	}
}

func TestSecretsLastAndAWithdrawnOneLeavesNoTrace(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "secrets")
	s, file := open(t, dir), filepath.Join(dir, fileName)
	for name, value := range map[string]string{"A": "kept", "AB": "withdrawn"} {
		if _, err := s.Set(name, value, []string{"a.test"}); err != nil {
			t.Fatal(err)
		}
	}
	authority, _ := s.Authority()
	if err := s.Remove("AB"); err != nil || fault.CodeOf(s.Remove("AB")) != fault.NotFound {
		t.Fatal(err)
	}
	s = open(t, dir)
	header := http.Header{"Key": {Placeholder("AB") + strings.Repeat(Placeholder("A"), maxUses+1)}}
	s.Inject([]string{"A", "AB"}, "a.test:443", header)
	if got := header.Get("Key"); got != Placeholder("AB")+strings.Repeat("kept", maxUses)+Placeholder("A") {
		t.Errorf("got %q", got)
	}
	stored, _ := os.ReadFile(file)
	info, _ := os.Stat(file)
	if again, _ := s.Authority(); string(again) != string(authority) || strings.Contains(string(again), "PRIVATE") ||
		strings.Contains(string(stored), "withdrawn") || info.Mode().Perm() != 0o600 {
		t.Errorf("the authority is %s, and the file has mode %v", again, info.Mode())
	}

	if err := os.WriteFile(file, stored[:len(stored)-3], 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := open(t, dir).Set("B", "new", []string{"a.test"}); fault.CodeOf(err) != fault.Corrupt {
		t.Errorf("a damaged file gave %v", err)
	}
}
