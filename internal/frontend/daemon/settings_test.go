package daemon

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSettings(t *testing.T) {
	for text, want := range map[string]string{
		"\ufeff# ours\r\nhttps_proxy = \"http://me:pw@proxy.test:3128\"\r\n" +
			"export NO_PROXY=.corp.test\r\n": "proxy.test:3128",
		"HTTPS_PROXY=proxy.test:8080": "proxy.test:8080",
		"HTTPS_PROXY=":                "none",
		"":                            "inherited.test:1",
		"KOSA8_CONFINE=off":           "is no setting",
		"SSL_CERT_FILE=missing.pem":   "put the file in",
	} {
		home := t.TempDir()
		for _, name := range settable {
			t.Setenv(name, "")
			t.Setenv(strings.ToLower(name), "")
		}
		t.Setenv("https_proxy", "inherited.test:1")
		if err := os.WriteFile(filepath.Join(home, settingsName), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		got := "none"
		if err := applySettings(home); err != nil {
			got = err.Error()
		} else if choose := GuestProxy(); choose != nil {
			proxy, _ := choose(&url.URL{Scheme: "https", Host: "a.test:443"})
			got = proxy.Host
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q gave %s, want %s", text, got, want)
		}
	}
}
