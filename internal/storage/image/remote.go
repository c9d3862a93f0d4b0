package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// Login is what a registry is given. The zero value is anonymous.
type Login = source.Login

// Remote is how to reach one reference in a registry.
type Remote struct {
	Ref     name.Reference
	Options []remote.Option
	login   Login
}

// Connect prepares to reach ref, without using the network yet. A nil login is looked up with FindLogin.
func Connect(ctx context.Context, ref string, login *Login, publicOnly bool) (*Remote, error) {
	parsed, err := source.ParseRef(ref)
	if err == nil && login == nil {
		login, err = source.FindLogin(ctx, ref)
	}
	if err != nil {
		return nil, err
	}
	r, auth := &Remote{Ref: parsed}, authn.Anonymous
	if login != nil && *login != (Login{}) {
		r.login, auth = *login, authn.FromConfig(authn.AuthConfig{
			Username: login.Username, Password: login.Password,
			IdentityToken: login.IdentityToken, RegistryToken: login.RegistryToken,
		})
	}
	next := remote.DefaultTransport
	if publicOnly {
		next = sharedPublicTransport()
	}
	r.Options = []remote.Option{
		remote.WithContext(ctx), remote.WithAuth(auth), remote.WithUserAgent("kosa8"),
		remote.WithTransport(guardedTransport{next, stallTimeout}),
	}
	return r, nil
}

// canonical gives all spellings of a reference one name, in the short form that people type.
func canonical(ref string) string {
	parsed, err := source.ParseRef(ref)
	if err != nil {
		return source.Absolute(ref)
	}
	short, isDefault := strings.CutPrefix(parsed.Name(), name.DefaultRegistry+"/")
	if isDefault && strings.Count(short, "/") == 1 {
		short = strings.TrimPrefix(short, "library/")
	}
	if again, err := source.ParseRef(short); err != nil || again.Name() != parsed.Name() {
		return parsed.Name()
	}
	return short
}

// Explain turns an error of the registry library into one with a code and a remedy. What the server
// wrote is left out, as are URLs: either can hold a login, a token or terminal escapes.
func (r *Remote) Explain(err error) error {
	host := r.Ref.Context().RegistryStr()
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fault.New(fault.Unavailable,
			"the certificate of %s is not trusted (%.200q): add its authority to the system's",
			host, failure.Err.Error())
	}
	if response, ok := errors.AsType[*transport.Error](err); ok {
		switch status := response.StatusCode; status {
		case http.StatusUnauthorized, http.StatusForbidden:
			why := "refused the login"
			if r.login == (Login{}) {
				why = "wants a login for it"
			}
			return fault.New(fault.Unauthorized,
				"%s %s, or has no such repository: check the name, or run docker login %[1]s", host, why)
		case http.StatusNotFound:
			return fault.New(fault.NotFound, "%s does not have it: check the name and tag", host)
		case http.StatusTooManyRequests:
			return fault.New(fault.Unavailable, "%s is limiting requests: wait, or run docker login %[1]s", host)
		default:
			return fault.New(fault.Unavailable, "%s answered %d %s", host, status, http.StatusText(status))
		}
	}
	for _, plain := range []error{context.Canceled, netrule.ErrNotPublic, errStalled, errPlainHTTP} {
		if errors.Is(err, plain) {
			return fmt.Errorf("%s: %w", host, plain)
		}
	}
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return fault.New(fault.Unavailable, "cannot reach %s: %w", host, failure)
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	switch {
	case err == nil || isFileError(err):
		return err
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%s: %w", host, context.DeadlineExceeded)
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return fault.New(fault.Unavailable, "the transfer with %s broke off: try again", host)
	case strings.Contains(err.Error(), "checksum"), strings.Contains(err.Error(), "does not match"):
		return fault.New(fault.Corrupt, "the download from %s is damaged: it does not match its digest", host)
	}
	code := fault.CodeOf(err)
	if code == fault.Internal {
		code = fault.Unavailable
	}
	// The library puts a server's body after a line break.
	line, _, _ := strings.Cut(source.Scrub(r.login, err.Error()), "\n")
	return fault.New(code, "%s: %.300q", host, line)
}

const stallTimeout = time.Minute

var (
	errStalled   = fault.New(fault.Timeout, "the registry stopped sending")
	errPlainHTTP = fault.New(fault.Forbidden, "it does not answer over HTTPS, and plain HTTP is only for loopback")
)

// guardedTransport keeps plain HTTP on this machine, which the library would also allow on private networks,
// and ends a download that has stalled.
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
	if request.Method != http.MethodGet && request.Method != http.MethodHead {
		return g.next.RoundTrip(request)
	}
	ctx, cancel := context.WithCancelCause(request.Context())
	timer := time.AfterFunc(g.stall, func() { cancel(errStalled) })
	body := &watchedBody{ctx: ctx, cancel: cancel, stall: g.stall, timer: timer}
	response, err := g.next.RoundTrip(request.WithContext(ctx))
	if err = body.stopTimer(err); err != nil {
		cancel(nil)
		return nil, err
	}
	body.ReadCloser, response.Body = response.Body, body
	return response, nil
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

// worthRetrying reports whether an explained error may pass by itself.
func worthRetrying(err error) bool {
	if _, unknownHost := errors.AsType[*net.DNSError](err); unknownHost || errors.Is(err, syscall.ECONNREFUSED) {
		return false
	}
	return fault.CodeOf(err) == fault.Unavailable || fault.CodeOf(err) == fault.Corrupt || errors.Is(err, errStalled)
}
