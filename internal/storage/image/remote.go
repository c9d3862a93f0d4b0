package image

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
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
	rate    rateWatcher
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
	r, auth := &Remote{Ref: parsed, login: *cmp.Or(login, &Login{})}, authn.Anonymous
	if r.hasLogin() {
		auth = authn.FromConfig(authn.AuthConfig{
			Username: login.Username, Password: login.Password,
			IdentityToken: login.IdentityToken, RegistryToken: login.RegistryToken,
		})
	}
	if r.login.Authorities == "" {
		r.login.Authorities = source.FindAuthorities(parsed.Context().RegistryStr())
	}
	if r.rate.next, err = newTransport(r.login, publicOnly); err != nil {
		return nil, err
	}
	r.Options = []remote.Option{
		remote.WithContext(ctx), remote.WithAuth(auth), remote.WithUserAgent("kosa8"),
		remote.WithTransport(guardedTransport{&r.rate, stallTimeout}),
	}
	return r, nil
}

func (r *Remote) hasLogin() bool {
	return r.login != Login{Authorities: r.login.Authorities, Certificate: r.login.Certificate}
}

// explainRefusal adds the registry's own codes, which are safe to show if they look like codes.
func (r *Remote) explainRefusal(host string, response *transport.Error) error {
	var codes []string
	for _, diagnostic := range response.Errors[:min(len(response.Errors), 4)] {
		code := source.Scrub(r.login, string(diagnostic.Code))
		if code != "" && len(code) <= 40 && strings.Trim(code, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_") == "" {
			codes = append(codes, code)
		}
	}
	said := ""
	if codes != nil {
		said = " (it says " + strings.Join(slices.Compact(codes), ", ") + ")"
	}
	switch status := response.StatusCode; {
	case status == http.StatusTooManyRequests || slices.Contains(codes, string(transport.TooManyRequestsErrorCode)):
		wait := "wait"
		if asked := time.Duration(r.rate.wait.Load()); asked > 0 {
			wait += " " + asked.String()
		}
		return fault.New(
			fault.Unavailable,
			"%s is limiting requests: %s, or run docker login %[1]s%[3]s",
			host,
			wait,
			said,
		)
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		why := "refused the login"
		if !r.hasLogin() {
			why = "wants a login for it"
		}
		return fault.New(fault.Unauthorized,
			"%s %s, or has no such repository: check the name, or run docker login %[1]s%[3]s", host, why, said)
	case status == http.StatusNotFound:
		return fault.New(fault.NotFound, "%s does not have it: check the name and tag%s", host, said)
	default:
		return fault.New(fault.Unavailable, "%s answered %d %s%s", host, status, http.StatusText(status), said)
	}
}

// Explain turns an error of the registry library into one with a code and a remedy. The server's
// messages are left out, as are URLs: either can hold a login, a token or terminal escapes.
func (r *Remote) Explain(err error) error {
	host := r.Ref.Context().RegistryStr()
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fault.New(fault.Unavailable,
			"the certificate of %s is not trusted (%.200q): add its authority to the system's, "+
				"or as ~/.docker/certs.d/%[1]s/ca.crt",
			host, failure.Err.Error())
	}
	if response, ok := errors.AsType[*transport.Error](err); ok {
		return r.explainRefusal(host, response)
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

// retryDelays are the waits between the attempts at one request.
var retryDelays = []time.Duration{250 * time.Millisecond, time.Second, 3 * time.Second}

// longestRetry is the most that a registry may ask us to wait. Beyond it the user is told.
const longestRetry = 10 * time.Second

// Retry repeats a request whose failure may pass by itself, and explains the last one.
func (r *Remote) Retry(ctx context.Context, attempt func() error) error {
	for i := 0; ; i++ {
		err := r.Explain(attempt())
		asked := time.Duration(r.rate.wait.Load())
		if err == nil || i == len(retryDelays) || !worthRetrying(err) || asked > longestRetry {
			return err
		}
		select {
		case <-time.After(max(retryDelays[i], asked)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Open makes the first request, for the reference's manifest.
func (r *Remote) Open(ctx context.Context) (puller *remote.Puller, manifest []byte, err error) {
	// A Puller remembers a failed handshake, so each attempt takes a new one.
	err = r.Retry(ctx, func() error {
		// The library's own retries would multiply ours.
		puller, err = remote.NewPuller(append(slices.Clone(r.Options), remote.WithRetryStatusCodes(0))...)
		if err == nil {
			manifest, err = getManifest(ctx, puller, r.Ref)
		}
		return err
	})
	return puller, manifest, err
}

func getManifest(ctx context.Context, puller *remote.Puller, ref name.Reference) ([]byte, error) {
	found, err := puller.Get(ctx, ref)
	if err != nil {
		return nil, err
	}
	return found.Manifest, nil
}

// worthRetrying reports whether an explained error may pass by itself.
func worthRetrying(err error) bool {
	if _, unknownHost := errors.AsType[*net.DNSError](err); unknownHost || errors.Is(err, syscall.ECONNREFUSED) {
		return false
	}
	return fault.CodeOf(err) == fault.Unavailable || fault.CodeOf(err) == fault.Corrupt || errors.Is(err, errStalled)
}
