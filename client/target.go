package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/labstatus"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const dialTimeout = 10 * time.Second

var errNotRunning = fault.New(fault.Unavailable, "the daemon is not running; start it with `kosa8 daemon start`")

// A target is where a daemon listens: on a socket, or else at a TCP address.
type target struct {
	home    string // set only for the local daemon, which can be started
	socket  string
	address string
	tls     *tls.Config
	token   string
}

func findTarget(o Options) (t target, err error) {
	if o.Host == "" {
		t.home, err = local.Home(o.Home)
		t.socket = filepath.Join(t.home, wire.SocketName)
		return t, err
	}
	if path, ok := strings.CutPrefix(o.Host, "unix://"); ok && filepath.IsAbs(path) {
		return target{socket: path}, nil
	}
	host := o.Host
	switch {
	case strings.Contains(host, "://"):
	case netrule.IsLoopback(host):
		host = "http://" + host
	default:
		host = "https://" + host
	}
	// The value is never quoted, since it may hold a password.
	u, err := url.Parse(strings.TrimSuffix(host, "/"))
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" ||
		u.Hostname() == "" || u.User != nil || u.Path+u.RawQuery != "":
		return t, fault.New(fault.Invalid,
			"KOSA8_HOST must have the form http://127.0.0.1:PORT, https://HOST:PORT or unix:///PATH")
	case u.Scheme == "http" && !netrule.IsLoopback(u.Host):
		return t, fault.New(fault.Invalid, "%s is not a loopback address, so KOSA8_HOST must use https", u.Hostname())
	}
	t.token = strings.TrimSpace(o.Token)
	t.address = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), u.Scheme))
	if u.Scheme == "https" {
		t.tls, err = tlsConfig(o.CACert)
	}
	return t, err
}

func tlsConfig(caCert string) (*tls.Config, error) {
	config := &tls.Config{ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	if caCert == "" {
		return config, nil
	}
	pem, err := os.ReadFile(caCert)
	if err != nil {
		return nil, fault.New(fault.Invalid, "cannot read KOSA8_CA_CERT: %w", err)
	}
	if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
		return nil, fault.New(fault.Invalid, "KOSA8_CA_CERT is %s, which holds no PEM certificate", caCert)
	}
	return config, nil
}

// connect starts the daemon if need be, unless the route only asks about it or stops it.
func (c *Client) connect(ctx context.Context, route *wire.Route) (net.Conn, error) {
	conn, err := c.target.dial(ctx)
	if !errors.Is(err, errNotRunning) || c.options.NoStart ||
		route == wire.GetStatus.Route || route == wire.StopDaemon.Route {
		return conn, err
	}
	if _, err := c.start(ctx, nil); err != nil {
		return nil, err
	}
	return c.target.dial(ctx)
}

func (t target) dial(ctx context.Context) (conn net.Conn, err error) {
	dialer := &net.Dialer{Timeout: dialTimeout}
	switch {
	case t.socket != "":
		conn, err = wire.DialSocket(ctx, t.socket)
	case t.tls != nil:
		conn, err = (&tls.Dialer{NetDialer: dialer, Config: t.tls}).DialContext(ctx, "tcp", t.address)
	default:
		conn, err = dialer.DialContext(ctx, "tcp", t.address)
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case t.home != "" && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)):
		return nil, cmp.Or(labstatus.Check(ctx, t.home), errNotRunning)
	case errors.Is(err, fs.ErrPermission):
		return nil, fault.New(fault.Forbidden,
			"cannot reach the daemon: %w; if it is another user's, set KOSA8_HOME to a folder of your own", err)
	case untrusted:
		return nil, fault.New(fault.Unavailable,
			"cannot trust the daemon: %w; KOSA8_CA_CERT names the authority to trust", err)
	case t.home != "":
		return nil, fault.New(fault.Unavailable, "cannot reach the daemon of KOSA8_HOME: %w", err)
	}
	return nil, fault.New(fault.Unavailable, "cannot reach the daemon at KOSA8_HOST: %w", err)
}

// lost explains a connection that broke.
func (t target) lost(ctx context.Context, err error) error {
	if t.home != "" {
		if err := labstatus.Check(ctx, t.home); err != nil {
			return err
		}
	}
	return fault.New(fault.Unavailable,
		"lost the connection to the daemon (%v); if it crashed, %s in its home says why", err, stderrName)
}
