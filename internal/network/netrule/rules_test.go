package netrule

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestPublicOnly(t *testing.T) {
	got := Rules{Allow: []string{"10.0.0.0/8", "example.com:443", " 10.1.1.1:80"}, HostPorts: []uint16{22}}.PublicOnly()
	if len(got.HostPorts) > 0 || !slices.Equal(got.Allow, []string{"example.com:443"}) {
		t.Errorf("got %+v", got)
	}
	if policy, err := (Rules{Allow: []string{"10.1.1.1"}}).PublicOnly().Compile(); err != nil || !policy.Denies() {
		t.Errorf("losing its last rule opened the internet (%v)", err)
	}
}

// Imports and the MCP server rely on IsAddress to find every rule that can open a closed range.
func FuzzIsAddressAgreesWithCompile(f *testing.F) {
	for _, text := range []string{"10.0.0.1", " 10.0.0.0/8:80\n", "1.example", "*.10.0.0.1", "0x7f.1", "1-2"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		policy, err := Rules{Allow: []string{text}}.Compile()
		if err == nil && policy.allow[0].prefix.IsValid() != IsAddress(text) {
			t.Fatalf("%q compiles to %+v", text, policy.allow[0])
		}
	})
}

func TestIsLoopback(t *testing.T) {
	for host, want := range map[string]bool{
		"localhost": true, "LOCALHOST:80": true, "127.0.0.1:1": true, "127.9.9.9": true, "[::1]:1": true, "[::1]": true,
		"": false, ":80": false, "0.0.0.0:80": false, "[::]:80": false, "localhost.example": false,
		"127.0.0.1.example:80": false,
	} {
		if IsLoopback(host) != want {
			t.Errorf("IsLoopback(%q) = %v", host, !want)
		}
	}
}

func TestARefusalInTheProxyRangeNamesTheRuleThatOpensIt(t *testing.T) {
	to := netip.MustParseAddrPort("198.18.0.7:443")
	reason, _ := new(Policy).DenyReason(to, nil)
	_, rule, _ := strings.Cut(reason, "--egress-allow ")
	policy, err := Rules{Allow: []string{strings.TrimSuffix(rule, " opens it")}}.Compile()
	if err != nil {
		t.Fatal(reason, err)
	}
	if reason, _ := policy.DenyReason(to, nil); reason != "" {
		t.Error(reason)
	}
}
