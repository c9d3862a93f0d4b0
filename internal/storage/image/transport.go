package image

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// newTransport shares its connections with other transfers, unless the registry has certificates of its own.
func newTransport(login Login, publicOnly bool) (http.RoundTripper, error) {
	if login.Authorities == "" && login.Certificate == "" {
		if publicOnly {
			return sharedPublicTransport(), nil
		}
		return remote.DefaultTransport, nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	if login.Authorities != "" && !roots.AppendCertsFromPEM([]byte(login.Authorities)) {
		return nil, fault.New(fault.Invalid, "the registry's .crt files in certs.d hold no certificate in PEM")
	}
	own := remote.DefaultTransport.(*http.Transport).Clone()
	own.TLSClientConfig = &tls.Config{RootCAs: roots}
	if pem := []byte(login.Certificate); len(pem) > 0 {
		pair, err := tls.X509KeyPair(pem, pem)
		if err != nil {
			return nil, fault.New(fault.Invalid, "the registry's .cert and .key in certs.d are no pair in PEM: %w", err)
		}
		own.TLSClientConfig.Certificates = []tls.Certificate{pair}
	}
	if publicOnly {
		return newPublicTransport(own), nil
	}
	return own, nil
}

// rateWatcher notes how long a registry last asked to be left alone, which the library's errors leave out.
type rateWatcher struct {
	next http.RoundTripper
	wait atomic.Int64
}

func (w *rateWatcher) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	if err == nil {
		header := response.Header.Get("Retry-After")
		seconds, _ := strconv.ParseUint(header, 10, 31)
		wait := time.Duration(seconds) * time.Second
		if until, err := http.ParseTime(header); err == nil {
			wait = time.Until(until).Round(time.Second)
		}
		w.wait.Store(int64(wait))
	}
	return response, err
}

const stallTimeout = time.Minute

var (
	errStalled   = fault.New(fault.Timeout, "the registry stopped sending or receiving")
	errPlainHTTP = fault.New(fault.Forbidden, "it does not answer over HTTPS, and plain HTTP is only for loopback")
)

// guardedTransport keeps plain HTTP on this machine, which the library would also allow on private networks,
// and ends a transfer that has stalled.
type guardedTransport struct {
	next  http.RoundTripper
	stall time.Duration
}

func (g guardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Scheme != "https" && !netrule.IsLoopback(request.URL.Hostname()) {
		if request.Body != nil {
			request.Body.Close()
		}
		return nil, errPlainHTTP
	}
	ctx, cancel := context.WithCancelCause(request.Context())
	timer := time.AfterFunc(g.stall, func() { cancel(errStalled) })
	body := &watchedBody{ctx: ctx, cancel: cancel, stall: g.stall, timer: timer}
	request = request.WithContext(ctx)
	if request.Body != nil && request.Body != http.NoBody {
		request.Body = watchedUpload{request.Body, body}
	}
	response, err := g.next.RoundTrip(request)
	if err = body.stopTimer(err); err != nil {
		cancel(nil)
		return nil, err
	}
	body.ReadCloser, response.Body = response.Body, body
	return response, nil
}

// watchedUpload is read whenever the registry has taken more.
type watchedUpload struct {
	io.ReadCloser
	watch *watchedBody
}

func (u watchedUpload) Read(p []byte) (int, error) {
	u.watch.timer.Reset(u.watch.stall)
	return u.ReadCloser.Read(p)
}

type watchedBody struct {
	io.ReadCloser
	ctx    context.Context
	cancel context.CancelCauseFunc
	stall  time.Duration
	timer  *time.Timer
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	n, err := b.ReadCloser.Read(p)
	return n, b.stopTimer(err)
}

// stopTimer ends one wait, and names the stall if that is what broke it.
func (b *watchedBody) stopTimer(err error) error {
	b.timer.Stop()
	if err != nil && errors.Is(context.Cause(b.ctx), errStalled) {
		return errStalled
	}
	return err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
