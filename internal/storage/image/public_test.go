package image

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// Nothing here is dialled: the names lead to a fake resolver, and the proxy to a fake dialer.
func TestAPublicOnlyTransferRefusesEveryOtherAddress(t *testing.T) {
	errDialled := errors.New("dialled")
	transport := newPublicTransport(&http.Transport{
		Proxy:       http.ProxyURL(&url.URL{Scheme: "http", Host: "proxy.test"}),
		DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, errDialled },
	})
	transport.own = func() ([]netip.Addr, error) { return []netip.Addr{netip.MustParseAddr("198.51.100.9")}, nil }
	for want, addrs := range map[error][]string{
		errDialled: {"203.0.113.7", "2001:db8::1", "198.18.0.7", "64:ff9b::cb00:7107"},
		netrule.ErrNotPublic: {
			"127.0.0.2", "0.0.0.0", "::", "::1", "::ffff:127.0.0.1", "10.1.2.3", "169.254.169.254", "100.64.0.1",
			"fd00::1", "fe80::1%eth0", "64:ff9b::a01:203", "198.51.100.9", "::ffff:198.51.100.9",
		},
	} {
		for _, addr := range addrs {
			transport.lookup = func(context.Context, string, string) ([]netip.Addr, error) {
				return []netip.Addr{netip.MustParseAddr("203.0.113.8"), netip.MustParseAddr(addr)}, nil
			}
			request := httptest.NewRequest(http.MethodGet, "https://registry.test/v2/", nil)
			if _, err := transport.RoundTrip(request); !errors.Is(err, want) { //nolint:bodyclose // none comes
				t.Errorf("%s gave %v, want %v", addr, err, want)
			}
		}
	}
}
