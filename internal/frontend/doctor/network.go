package doctor

import (
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// checkNetwork sends nothing. What it cannot read counts as no sign of a proxy.
func checkNetwork() Check {
	own, _ := netrule.HostAddrs()
	resolver, _ := os.ReadFile("/etc/resolv.conf")
	return judgeNetwork(own, string(resolver))
}

func judgeNetwork(addrs []netip.Addr, resolvConf string) Check {
	const name = "network"
	for line := range strings.Lines(resolvConf) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "nameserver" {
			server, _ := netip.ParseAddr(words[1]) // the zero address is in no range
			addrs = append(addrs, server)
		}
	}
	if i := slices.IndexFunc(addrs, netrule.ProxyRange.Contains); i >= 0 {
		return warning(name, "%s suggests a proxy that puts every name in %s, which is closed to guests: "+
			"create sandboxes with --egress any --egress-allow %[2]s", addrs[i], netrule.ProxyRange)
	}
	return passed(name, "no sign of a proxy that hands out private addresses")
}
