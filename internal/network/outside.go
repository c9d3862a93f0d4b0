package network

import (
	"context"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// Outside is all that a Network uses of the host. A nil field means the real thing.
type Outside struct {
	// Dial connects over "tcp" or "udp". It takes an address, so no second lookup can change what was judged.
	Dial func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error)
	// Resolver answers the guest's DNS queries.
	Resolver Resolver
	// HostAddrs lists the addresses of the host's own interfaces.
	HostAddrs func() ([]netip.Addr, error)
	// Roots are the authorities that the host trusts.
	Roots *x509.CertPool
	// Proxy is as in http.Transport, but for a URL. nil is none.
	Proxy func(*url.URL) (*url.URL, error)
}

// Resolver looks up names, which come in lower case and without a final dot. One that also has net.Resolver's
// LookupTXT, LookupMX and LookupSRV is asked for those records too.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

type recordResolver interface {
	LookupTXT(ctx context.Context, name string) ([]string, error)
	LookupMX(ctx context.Context, name string) ([]*net.MX, error)
	LookupSRV(ctx context.Context, service, proto, name string) (string, []*net.SRV, error)
}

func (o Outside) withDefaults() Outside {
	if o.Dial == nil {
		o.Dial = func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr.String())
		}
	}
	if o.Resolver == nil {
		o.Resolver = hostResolver{}
	}
	if o.HostAddrs == nil {
		o.HostAddrs = interfaceAddrs.get
	}
	return o
}

type hostResolver struct{}

// rooted keeps the host's search domains from turning an allowed name into another. A single label stays as it
// is, or /etc/hosts would not match it.
func rooted(name string) string {
	if strings.Contains(name, ".") {
		return name + "."
	}
	return name
}

func (hostResolver) LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, network, rooted(host))
}

func (hostResolver) LookupTXT(ctx context.Context, name string) ([]string, error) {
	return net.DefaultResolver.LookupTXT(ctx, rooted(name))
}

func (hostResolver) LookupMX(ctx context.Context, name string) ([]*net.MX, error) {
	return net.DefaultResolver.LookupMX(ctx, rooted(name))
}

func (hostResolver) LookupSRV(ctx context.Context, service, proto, name string) (string, []*net.SRV, error) {
	return net.DefaultResolver.LookupSRV(ctx, service, proto, rooted(name))
}

// addrCache spares the host a listing of its interfaces for every connection.
type addrCache struct {
	mu    sync.Mutex
	addrs []netip.Addr
	read  time.Time
}

var interfaceAddrs addrCache

func (c *addrCache) get() ([]netip.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.read) < time.Second {
		return c.addrs, nil
	}
	addrs, err := netrule.HostAddrs()
	if err == nil {
		c.addrs, c.read = addrs, time.Now()
	}
	return addrs, err
}
