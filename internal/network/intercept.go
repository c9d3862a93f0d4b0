package network

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// Limits for one connection whose TLS the gateway ends.
const (
	maxHeaderBytes = 128 << 10
	maxStreams     = 100
	maxUpstreams   = 32 // if the guest speaks HTTP/2 and the server does not
	upstreamIdle   = 90 * time.Second
)

var (
	errNotOurs = errors.New("the name has no secret")
	silent     = log.New(io.Discard, "", 0)
)

// secretHosts lists the names for a destination to which one of the guest's secrets may go.
func (n *Network) secretHosts(to netip.AddrPort) []string {
	granted := n.policy.Secrets()
	if len(granted) == 0 {
		return nil
	}
	names := []string{to.Addr().String()}
	if to.Addr() == hostAddr {
		names = append(names, netrule.HostName)
	}
	for _, b := range n.bindings() {
		if b.Addr == to.Addr() {
			names = append(names, b.Name)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool {
		return !n.secrets.Covers(granted, netrule.HostPort(name, to.Port()))
	})
}

// intercept ends TLS if the guest asks for one of the names. Other sites may share the address, and the bytes for
// those pass as they are.
func (n *Network) intercept(guest *guestConn, to netip.AddrPort, names []string) {
	conn := &interceptedConn{guestConn: guest, closed: make(chan struct{})}
	var name string
	secure := tls.Server(conn, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name, _ = netrule.CanonicalName(cmp.Or(hello.ServerName, to.Addr().String()))
		if !slices.Contains(names, name) {
			return nil, errNotOurs
		}
		conn.ours, conn.greeting = true, nil
		certificate, err := n.secrets.Certificate(name)
		if err != nil {
			return nil, err
		}
		return &tls.Config{Certificates: []tls.Certificate{*certificate}, NextProtos: []string{"h2", "http/1.1"}}, nil
	}})
	_ = guest.SetDeadline(time.Now().Add(dialTimeout)) // cannot fail
	err := secure.Handshake()
	_ = guest.SetDeadline(time.Time{})
	switch {
	case !conn.ours:
		n.passOn(guest, to, conn.greeting)
	case err != nil:
		n.refuseFor(name, to, "the guest's program broke off TLS with the gateway; it must trust $SSL_CERT_FILE")
		guest.Abort()
	default:
		n.serveHTTP(secure, conn, to, name)
		_, _ = io.Copy(io.Discard, guest)
	}
}

func (n *Network) passOn(guest *guestConn, to netip.AddrPort, greeting []byte) {
	remote := n.dialTCP(to, "")
	if remote == nil {
		guest.Abort()
		return
	}
	defer remote.Close()
	defer context.AfterFunc(guest.alive, func() { abort(remote) })()
	_, _ = remote.Write(greeting) // the splice meets the same failure
	splice(guest.alive, guest, remote, n.failed)
}

// serveHTTP relays the requests of one connection until it closes. They go only to the address that the guest dialled,
// and only once the server there has proved the name.
func (n *Network) serveHTTP(secure *tls.Conn, conn *interceptedConn, to netip.AddrPort, name string) {
	ctx, cancel := context.WithCancel(conn.alive)
	defer cancel()
	upstream := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			remote := n.dialTCP(to, name)
			if remote == nil {
				return nil, errors.New("no connection")
			}
			return closeWith(ctx, remote), nil
		},
		TLSClientConfig:   &tls.Config{ServerName: name, RootCAs: n.outside.Roots},
		ForceAttemptHTTP2: true, DisableCompression: true, MaxConnsPerHost: maxUpstreams,
		TLSHandshakeTimeout: dialTimeout, IdleConnTimeout: upstreamIdle,
	}
	host := netrule.HostPort(name, to.Port())
	proxy := &httputil.ReverseProxy{
		Transport: upstream, FlushInterval: -1, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "https", host, r.In.URL.RawQuery
			for _, key := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values := r.In.Header[key]; values != nil { // which ReverseProxy has taken out
					r.Out.Header[key] = values
				}
			}
			if mayCarrySecret(r.In, name, to.Port()) {
				n.secrets.Inject(n.policy.Secrets(), host, r.Out.Header)
			}
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			// Any other error might quote a header.
			why := "the server could not be reached, or did not answer in HTTP"
			if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
				why = "the host does not trust the server's certificate: " + termtext.Cell(untrusted.Err.Error(), 200)
				n.refuseFor(name, to, why)
			}
			http.Error(w, "kosa8 gateway: "+host+": "+why, http.StatusBadGateway)
		},
	}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header()["Content-Type"], w.Header()["Date"] = nil, nil // so that neither is made up
			_ = http.NewResponseController(w).EnableFullDuplex()
			proxy.ServeHTTP(w, r)
		}),
		ErrorLog: silent, MaxHeaderBytes: maxHeaderBytes, HTTP2: &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		BaseContext: func(net.Listener) context.Context { return ctx }, DisableGeneralOptionsHandler: true,
	}
	_ = server.Serve(&oneConn{secure}) // ends at once, and leaves the connection served
	select {
	case <-conn.closed:
	case <-ctx.Done():
	}
}

// mayCarrySecret is false if the server might hand the request to another site, or send it back.
func mayCarrySecret(r *http.Request, name string, port uint16) bool {
	host, given, err := net.SplitHostPort(r.Host)
	if err != nil {
		host, given = r.Host, strconv.Itoa(int(port))
	}
	host, _ = netrule.CanonicalName(host)
	return host == name && given == strconv.Itoa(int(port)) && r.URL.Opaque == "" &&
		!slices.Contains([]string{http.MethodTrace, "TRACK", http.MethodConnect}, strings.ToUpper(r.Method))
}

// closeWith returns conn, which the end of ctx also closes.
func closeWith(ctx context.Context, conn net.Conn) net.Conn {
	return watchedConn{conn, context.AfterFunc(ctx, func() { conn.Close() })}
}

type watchedConn struct {
	net.Conn
	stop func() bool
}

func (c watchedConn) Close() error {
	c.stop()
	return c.Conn.Close()
}

// An interceptedConn remembers what the guest says, and says nothing itself, until the name is known to be ours.
type interceptedConn struct {
	*guestConn
	ours     bool
	greeting []byte

	closing sync.Once
	closed  chan struct{}
}

func (c *interceptedConn) Read(p []byte) (int, error) {
	count, err := c.guestConn.Read(p)
	if !c.ours {
		c.greeting = append(c.greeting, p[:count]...)
	}
	return count, err
}

func (c *interceptedConn) Write(p []byte) (int, error) {
	if !c.ours {
		return len(p), nil
	}
	return c.guestConn.Write(p)
}

// Close lets the guest take what has been sent.
func (c *interceptedConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.CloseWrite()
}

// oneConn is a listener that has just one connection.
type oneConn struct{ conn net.Conn }

func (l *oneConn) Accept() (conn net.Conn, _ error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (*oneConn) Close() error   { return nil }
func (*oneConn) Addr() net.Addr { return new(net.TCPAddr) }
