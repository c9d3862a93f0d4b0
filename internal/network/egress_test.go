package network

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func allow(rules ...string) netrule.Rules { return netrule.Rules{Allow: rules} }

func newJudge(t testing.TB, rules netrule.Rules, w *world) *Network {
	n := New(Config{Policy: must(rules.Compile()), Outside: w.outside(), Deliver: func([]byte) {}})
	t.Cleanup(n.Close)
	return n
}

func TestPolicy(t *testing.T) {
	const noRule = "no egress rule"
	for _, c := range []struct {
		rules   netrule.Rules
		reasons map[string]string // by destination; empty if it is open
	}{
		{netrule.Rules{}, map[string]string{
			publicWeb: "", "172.32.0.1:80": "", "100.128.0.1:80": "",
			"127.0.0.1:80": "loopback", "127.9.9.9:80": "loopback", "0.0.0.0:80": "reserved",
			"255.255.255.255:80": "reserved",
			"10.1.2.3:80":        "private", "172.31.255.255:80": "private", "192.168.1.1:80": "private",
			"169.254.1.1:80": "link-local", "169.254.169.254:80": "metadata", "100.100.100.200:80": "metadata",
			"168.63.129.16:80": "metadata",
			"100.64.0.1:80":    "carrier-grade", "239.1.1.1:80": "multicast", ownIP + ":80": "host's own",
			netrule.GuestAddr + ":80": "sandbox network", netrule.GatewayAddr + ":80": "sandbox network",
			netrule.HostAddr + ":80": "host port",
		}},
		{netrule.Rules{Egress: "deny", HostPorts: []uint16{5432}}, map[string]string{
			publicWeb: noRule, publicIP + ":53": noRule, netrule.HostAddr + ":5432": "",
			netrule.HostAddr + ":5433": "host port", "127.0.0.1:5432": "loopback",
		}},
		{allow("0.0.0.0/0:443"), map[string]string{
			publicIP + ":443": "", publicWeb: noRule, "10.1.2.3:443": "private", "169.254.169.254:443": "metadata",
			ownIP + ":443": "host's own",
		}},
		{allow("10.0.0.0/8", "192.168.0.0/16", "169.254.0.0/16", "100.64.0.0/10"), map[string]string{
			"10.1.2.3:80": "", "100.64.0.1:80": "", "10.0.0.5:80": "host's own", "172.16.0.1:80": "private",
			publicWeb:                noRule,
			netrule.HostAddr + ":80": "host port", netrule.GatewayAddr + ":80": "sandbox network",
			"169.254.169.254:80": "metadata", "100.100.100.200:80": "metadata",
		}},
		{netrule.Rules{Egress: "any", Allow: []string{"10.0.0.5:22", "169.254.169.254"}}, map[string]string{
			publicWeb: "", "10.0.0.5:22": "", "10.0.0.5:23": "private", "169.254.169.254:80": "",
		}},
	} {
		n := newJudge(t, c.rules, new(world))
		for to, want := range c.reasons {
			if got := n.denyReason(
				netip.MustParseAddrPort(to),
			); !strings.Contains(got, want) ||
				want == "" && got != "" {
				t.Errorf("%+v, %s: denyReason %q, want %q", c.rules, to, got, want)
			}
		}
	}
}

func TestUnknownHostAddressesCloseEgress(t *testing.T) {
	n := newJudge(t, netrule.Rules{}, new(world))
	n.outside.HostAddrs = func() ([]netip.Addr, error) { return nil, errors.New("no netlink") }
	if n.denyReason(netip.MustParseAddrPort(publicWeb)) == "" {
		t.Fatal("an address that may be the host's own is open")
	}
}

func TestRefusedFramesAreRecordedAndNeverDialled(t *testing.T) {
	w := new(world)
	n := newJudge(t, netrule.Rules{}, w)
	for _, to := range []string{"127.0.0.1", "10.1.2.3", "169.254.169.254", ownIP, netrule.HostAddr} {
		for protocol, frame := range map[string][]byte{
			"tcp": tcpFrame(to, 1, header.TCPFlagSyn), "udp": udpFrame(to, 80, nil),
		} {
			n.Input(frame)
			eventually(t, protocol+" to "+to+" is refused", func() bool {
				all := n.Refusals()
				return len(all) > 0 && all[len(all)-1].Protocol == protocol && all[len(all)-1].Target == to+":80"
			})
		}
	}
	if dialled, _ := w.asked(); len(dialled) != 0 {
		t.Fatalf("dialled %v", dialled)
	}
}

func TestRefusalsAreBounded(t *testing.T) {
	n := newJudge(t, netrule.Rules{Egress: "deny"}, new(world))
	for port := range uint16(500) {
		n.Input(udpFrame(publicIP, 1000+port, nil))
		n.Input(udpFrame(publicIP, 80, nil))
	}
	all := n.Refusals()
	if last := all[len(all)-1]; len(all) != maxRefusals || last.Target != publicWeb || last.Count != 500 {
		t.Fatalf("%d refusals, ending in %+v", len(all), last)
	}
}

func TestNameRules(t *testing.T) {
	w := &world{server: serve(t, echo), names: map[string][]string{
		"api.test": {
			publicIP,
		},
		"a.b.cdn.test":    {"203.0.113.8"},
		"rebind.cdn.test": {"169.254.169.254", "10.1.2.3", ownIP},
		"cdn.test":        {publicIP},
		"evilcdn.test":    {publicIP},
		"x.api.test":      {publicIP},
	}}
	g := newGuest(t, allow("API.test.:80", "*.cdn.test"), w.outside())
	refused := func(to string) {
		t.Helper()
		if _, err := g.dial("tcp", to); err == nil {
			t.Errorf("%s is open", to)
		}
	}
	for _, name := range []string{"cdn.test.", "evilcdn.test.", "x.api.test."} {
		if addrs, err := g.resolver("udp").LookupNetIP(t.Context(), "ip4", name); err == nil {
			t.Errorf("%s resolves to %v", name, addrs)
		}
	}
	refused(publicWeb)
	if dialled, looked := w.asked(); len(dialled)+len(looked) != 0 {
		t.Fatalf("the outside saw %v and %v", dialled, looked)
	}
	for _, name := range []string{"api.TEST.", "a.b.cdn.test.", "rebind.cdn.test."} {
		must(g.resolver("udp").LookupNetIP(t.Context(), "ip4", name))
	}
	expectEcho(t, must(g.dial("tcp", publicWeb)), "by name")
	expectEcho(t, must(g.dial("tcp", "203.0.113.8:8443")), "by wildcard")
	for _, to := range []string{publicIP + ":81", "10.1.2.3:80", ownIP + ":80", "169.254.169.254:80"} {
		refused(to)
	}
	all := g.network.Load().Refusals()
	if first, last := all[0], all[len(all)-1]; first.Protocol != "dns" || first.Target != "cdn.test" ||
		last.Name != "rebind.cdn.test" {
		t.Errorf("refusals: %+v", all)
	}
}

func TestLearntAddressesAreBoundedAndNotShared(t *testing.T) {
	numbered := func(i int) binding { return binding{fmt.Sprintf("n%d.test", i), netip.MustParseAddr(publicIP)} }
	parent := newJudge(t, allow("*.test"), new(world))
	for i := range maxLearnt + 10 {
		parent.learn(numbered(i))
	}
	child := New(Config{Inherit: parent.Capture()})
	defer child.Close()
	parent.learn(numbered(-1))
	child.learn(numbered(-2))
	for n, want := range map[*Network]binding{parent: numbered(-1), child: numbered(-2)} {
		if got := n.bindings(); len(got) != maxLearnt || got[0] != numbered(11) || got[maxLearnt-1] != want {
			t.Errorf("%d bindings, from %v to %v", len(got), got[0], got[len(got)-1])
		}
	}
}

var badRules = map[string]string{
	"":               "give a name",
	"*":              "wildcard",
	"a.*.test":       "wildcard",
	"a..test":        "give a name",
	"bücher.test":    "punycode",
	"a\x1b[2J":       "give a name",
	"https://a.test": "URL",
	"::1":            "IPv6",
	"a.test:0":       "65535",
	"a.test:65536":   "65535",
	"a.test:":        "65535",
	"10.0.0.0/33":    "CIDR",
	"1.2.3":          "CIDR",
	"010.1.1.1":      "CIDR",
	"224.0.0.1":      "multicast",
	"127.0.0.1:80":   "--allow-host-port",
	"localhost":      "--allow-host-port",
	netrule.HostName: "--allow-host-port",
}

func TestBadRules(t *testing.T) {
	check := func(rules netrule.Rules, want string) {
		if _, err := rules.Compile(); fault.CodeOf(err) != fault.Invalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60v: %v, want a mention of %q", rules, err, want)
		}
	}
	for text, want := range badRules {
		check(allow(text), want)
	}
	check(netrule.Rules{Egress: "none"}, "any or deny")
	check(netrule.Rules{HostPorts: []uint16{0}}, "65535")
	check(netrule.Rules{Allow: make([]string, netrule.MaxRules+1)}, "limit")
}

func FuzzRules(f *testing.F) {
	for text := range badRules {
		f.Add(text)
	}
	for _, text := range []string{"*.a.test:443", "0.0.0.0/0", "127.0.0.0/7"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := allow(text).Compile(); err != nil {
			if strings.ContainsAny(err.Error(), "\x1b\r\n") {
				t.Fatalf("error %q is not safe to print", err)
			}
			return
		}
		n := newJudge(t, allow(text), new(world))
		for _, to := range []string{"127.0.0.1:80", "0.0.0.0:80", "224.0.0.1:80", netrule.HostAddr + ":80"} {
			if n.denyReason(netip.MustParseAddrPort(to)) == "" {
				t.Fatalf("%s is open", to)
			}
		}
	})
}
