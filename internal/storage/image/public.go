package image

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const dialTimeout = 30 * time.Second

// publicTransport reaches only public addresses, wherever names, redirects and token servers point.
type publicTransport struct {
	proxied, direct *http.Transport
	lookup          func(ctx context.Context, network, host string) ([]netip.Addr, error)
	own             func() ([]netip.Addr, error)
}

var sharedPublicTransport = sync.OnceValue(func() *publicTransport {
	return newPublicTransport(remote.DefaultTransport.(*http.Transport))
})

func newPublicTransport(base *http.Transport) *publicTransport {
	t := &publicTransport{base, base.Clone(), net.DefaultResolver.LookupNetIP, netrule.HostAddrs}
	// The check is of the very address that is dialled, so no second lookup can change it.
	dialer := &net.Dialer{Timeout: dialTimeout, Control: func(_, address string, _ syscall.RawConn) error {
		to, _ := netip.ParseAddrPort(address) // the zero address is not public
		return t.check(to.Addr())
	}}
	t.direct.Proxy, t.direct.DialContext = nil, dialer.DialContext
	return t
}

func (t *publicTransport) check(addrs ...netip.Addr) error {
	own, err := t.own()
	if slices.ContainsFunc(addrs, func(a netip.Addr) bool {
		return !netrule.IsPublic(a) || slices.Contains(own, a.Unmap())
	}) {
		return netrule.ErrNotPublic
	}
	return err
}

func (t *publicTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if proxy, err := t.proxied.Proxy(request); proxy == nil && err == nil {
		return t.direct.RoundTrip(request)
	}
	// The user's proxy does the dialling. A name that only it can resolve is for it to judge.
	addrs, _ := t.lookup(request.Context(), "ip", request.URL.Hostname())
	if err := t.check(addrs...); err != nil {
		if request.Body != nil {
			request.Body.Close()
		}
		return nil, err
	}
	return t.proxied.RoundTrip(request)
}
