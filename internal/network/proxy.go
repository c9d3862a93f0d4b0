package network

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	// proxiedLookupTimeout leaves the guest's resolver time to hear of a stand-in.
	proxiedLookupTimeout = 3 * time.Second
	maxProxyAnswer       = 64 << 10
	httpsPort            = 443
)

// standIns are the addresses that a guest is given for names which only the proxy can resolve.
var standIns = netip.MustParsePrefix("198.19.0.0/16")

// proxyFor returns nil if a connection goes direct.
func (n *Network) proxyFor(host string) (*url.URL, error) {
	if n.outside.Proxy == nil {
		return nil, nil
	}
	return n.outside.Proxy(&url.URL{Scheme: "https", Host: host})
}

// isProxied reports whether a name can be left to the proxy. One that it might take for an address, or for something
// on its own network, cannot.
func (n *Network) isProxied(name string) bool {
	dot := strings.LastIndexByte(name, '.')
	top := name[dot+1:]
	if dot < 0 || top[0] < 'a' ||
		slices.Contains([]string{"internal", "local", "localhost", "localdomain", "arpa"}, top) {
		return false
	}
	proxy, _ := n.proxyFor(netrule.HostPort(name, httpsPort))
	return proxy != nil
}

// standIn picks an address that no other name has.
func (n *Network) standIn(name string) netip.Addr {
	known, bytes := n.bindings(), standIns.Addr().As4()
	for number := crc32.ChecksumIEEE([]byte(name)); ; number++ {
		bytes[2], bytes[3] = byte(number>>8), byte(number)
		addr := netip.AddrFrom4(bytes)
		if !slices.ContainsFunc(known, func(b binding) bool { return b.Addr == addr && b.Name != name }) {
			return addr
		}
	}
}

// nameOf returns the name that the guest most likely meant by a destination, among those that it may reach there.
func (n *Network) nameOf(to netip.AddrPort) (name string) {
	n.mu.Lock()
	known, latest := n.learnt, n.latest[to.Addr()]
	n.mu.Unlock()
	for _, b := range known {
		allowed := b.Addr == to.Addr() && (!n.policy.Denies() || n.policy.AllowsName(b.Name, to.Port()))
		if allowed && (name == "" || name != latest) && n.isProxied(b.Name) {
			name = b.Name
		}
	}
	return name
}

// isStandIn reports whether a destination stands for a name that the guest may reach through the proxy.
func (n *Network) isStandIn(to netip.AddrPort) bool {
	return n.outside.Proxy != nil && standIns.Contains(to.Addr()) && n.nameOf(to) != ""
}

// proxyRoute returns the proxy for an allowed destination, or nil, and what to ask it for.
func (n *Network) proxyRoute(to netip.AddrPort, name string) (proxy *url.URL, host string, err error) {
	if n.outside.Proxy == nil || !netrule.IsPublic(to.Addr()) {
		return nil, "", nil
	}
	// NO_PROXY may list the name that led here, or the address.
	for _, b := range n.bindings() {
		if b.Addr == to.Addr() {
			if proxy, err = n.proxyFor(netrule.HostPort(b.Name, to.Port())); proxy == nil {
				return nil, "", err
			}
		}
	}
	if name == "" || !n.isProxied(name) || n.policy.Denies() && !n.policy.AllowsName(name, to.Port()) {
		name = n.nameOf(to)
	}
	proxy, err = n.proxyFor(to.String())
	return proxy, netrule.HostPort(cmp.Or(name, to.Addr().String()), to.Port()), err
}

// errProxyRefused is a proxy's own refusal of a tunnel.
var errProxyRefused = errors.New("the proxy refused it")

// tunnel has a proxy connect to HOST:PORT. Its errors are safe to print, and hold no password.
func (n *Network) tunnel(ctx context.Context, proxy *url.URL, host string) (conn net.Conn, err error) {
	switch proxy.Scheme {
	case "http":
		var dialer net.Dialer
		conn, err = dialer.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "80")))
	case "https":
		dialer := tls.Dialer{Config: &tls.Config{RootCAs: n.outside.Roots}}
		conn, err = dialer.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "443")))
	default:
		return nil, errors.New("HTTPS_PROXY must start with http:// or https://")
	}
	if err != nil {
		return nil, fmt.Errorf("the proxy cannot be reached: %w", err)
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: host}, Host: host, Header: http.Header{}}
	if password, _ := proxy.User.Password(); proxy.User != nil {
		login := base64.StdEncoding.EncodeToString([]byte(proxy.User.Username() + ":" + password))
		request.Header.Set("Proxy-Authorization", "Basic "+login)
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	_ = request.Write(conn) // the read fails too
	//nolint:bodyclose // What follows the header is the tunnel.
	answer, err := http.ReadResponse(bufio.NewReader(oneByte{io.LimitReader(conn, maxProxyAnswer)}), request)
	switch {
	case !stop() || err != nil:
		err = errors.New("the proxy did not answer")
	case answer.StatusCode != http.StatusOK:
		err = fmt.Errorf("%w: %d %s", errProxyRefused, answer.StatusCode, http.StatusText(answer.StatusCode))
	default:
		return conn, nil
	}
	conn.Close()
	return nil, err
}

// oneByte keeps a buffer from taking what the server says first.
type oneByte struct{ io.Reader }

func (r oneByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
