package daemon

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"net"
	"net/http"
	"strings"

	"golang.org/x/net/netutil"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	minToken = 16
	// maxTCPConnections keeps strangers from using up the descriptors that sandboxes need.
	maxTCPConnections = 1024
)

// checkTCP returns nil if TLS is not to be used.
func (o Options) checkTCP() (*tls.Config, error) {
	secure := o.TLSCert != "" || o.TLSKey != ""
	if o.Listen == "" && !secure {
		return nil, nil
	}
	switch _, _, err := net.SplitHostPort(o.Listen); {
	case err != nil:
		return nil, fault.New(fault.Invalid,
			"the address to listen on is %q; it must have the form HOST:PORT", o.Listen)
	case len(o.Token) < minToken || strings.ContainsFunc(o.Token, func(r rune) bool { return r <= ' ' || r > '~' }):
		return nil, fault.New(fault.Invalid,
			"listening on TCP needs KOSA8_TOKEN, of at least %d printable ASCII characters and no spaces", minToken)
	case !secure && netrule.IsLoopback(o.Listen):
		return nil, nil
	case !secure:
		return nil, fault.New(fault.Invalid,
			"%s is not a loopback address, so it needs a TLS certificate and key", o.Listen)
	case o.TLSCert == "" || o.TLSKey == "":
		return nil, fault.New(fault.Invalid, "TLS needs both a certificate and a key")
	}
	certificate, err := tls.LoadX509KeyPair(o.TLSCert, o.TLSKey)
	if err != nil {
		return nil, fault.New(fault.Invalid, "cannot load the TLS certificate and key: %w", err)
	}
	// Streams begin with an upgrade, which HTTP/2 does not have.
	return &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"http/1.1"}}, nil
}

// listenTCP also returns the address in the form of KOSA8_HOST.
func listenTCP(address string, config *tls.Config) (net.Listener, string, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, "", fault.New(fault.Unavailable, "%w", err)
	}
	bound := listener.Addr().String()
	listener = netutil.LimitListener(listener, maxTCPConnections)
	switch {
	case config != nil:
		return tls.NewListener(listener, config), "https://" + bound, nil
	case !netrule.IsLoopback(bound):
		listener.Close()
		return nil, "", fault.New(fault.Invalid, "%s resolves to %s, so it needs a TLS certificate and key",
			address, bound)
	}
	return listener, "http://" + bound, nil
}

// peerKey holds the user id at the other end of a Unix socket, or -1 if that is unknown. TCP has none.
type peerKey struct{}

func withPeer(ctx context.Context, conn net.Conn) context.Context {
	local, ok := conn.(*net.UnixConn)
	if !ok {
		return ctx
	}
	uid := -1
	if raw, err := local.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { uid = peerUID(int(fd)) })
	}
	return context.WithValue(ctx, peerKey{}, uid)
}

// admit decides whether a request may use the daemon at all.
func (s *server) admit(r *http.Request) error {
	// Sec-Fetch-Site is "none" only for an address that the user typed, but the API has nothing to show there.
	if len(r.Header.Values("Origin"))+len(r.Header.Values("Sec-Fetch-Site")) > 0 {
		return fault.New(fault.Forbidden, "the daemon takes no requests from web browsers")
	}
	if uid, local := r.Context().Value(peerKey{}).(int); local {
		if uid != s.owner {
			return fault.New(fault.Forbidden,
				"this daemon belongs to user %d; set KOSA8_HOME to a folder of your own", s.owner)
		}
		return nil
	}
	// A name that an attacker has pointed at loopback shows in Host. With TLS it fails the certificate instead.
	if r.TLS == nil && !netrule.IsLoopback(r.Host) {
		return fault.New(fault.Forbidden, "without TLS, the Host header must be localhost or a loopback address")
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	// Comparing digests hides the token's length too.
	given, wanted := sha256.Sum256([]byte(token)), sha256.Sum256([]byte(s.token))
	if subtle.ConstantTimeCompare(given[:], wanted[:]) != 1 || s.token == "" || !strings.EqualFold(scheme, "Bearer") {
		return fault.New(fault.Unauthorized, "the token is missing or wrong; set KOSA8_TOKEN to the daemon's")
	}
	return nil
}
