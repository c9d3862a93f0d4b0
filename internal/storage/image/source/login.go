package source

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// Login is what a registry is given. The zero value is anonymous.
type Login struct {
	Username      string `json:"username,omitempty"`
	Password      string `json:"password,omitempty"`
	IdentityToken string `json:"identity_token,omitempty"`
	RegistryToken string `json:"registry_token,omitempty"`
	// Authorities are trusted besides the system's. Certificate is the client's, followed by its key. Both are PEM.
	Authorities string `json:"authorities,omitempty"`
	Certificate string `json:"certificate,omitempty"`
}

const hiddenLogin = "[login]"

// Format keeps a login out of anything printed.
func (Login) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, hiddenLogin) }

// LogValue keeps a login out of structured logs.
func (Login) LogValue() slog.Value { return slog.StringValue(hiddenLogin) }

// FindLogin asks Docker's configuration, credential helpers and certs.d for ref's login. It returns nil if there is
// none.
func FindLogin(ctx context.Context, ref string) (*Login, error) {
	if IsLocal(ref) || strings.HasPrefix(ref, "sha256:") {
		return nil, nil
	}
	parsed, err := ParseRef(ref)
	if err != nil {
		return nil, err
	}
	// A credential helper may wait for a person, and the library cannot cancel it.
	var config *authn.AuthConfig
	done := make(chan error, 1)
	go func() {
		found, err := authn.Resolve(ctx, authn.DefaultKeychain, parsed.Context())
		if err == nil {
			config, err = authn.Authorization(ctx, found)
		}
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err = <-done:
	}
	if err != nil {
		// The cause can quote the file or the helper's output, so it is not passed on.
		cause := "Docker's config.json is damaged, or its credential helper failed"
		if strings.Contains(err.Error(), "executable file not found") {
			cause = "the credential helper named in Docker's config.json is not on PATH"
		}
		return nil, fault.New(fault.Unauthorized,
			"cannot read the login for %s: %s", parsed.Context().RegistryStr(), cause)
	}
	login := Login{
		Username: config.Username, Password: config.Password,
		IdentityToken: config.IdentityToken, RegistryToken: config.RegistryToken,
	}
	if err := addCertificates(&login, parsed.Context().RegistryStr()); err != nil || login == (Login{}) {
		return nil, err
	}
	return &login, nil
}

// ParseRef reads a reference to a registry.
func ParseRef(ref string) (name.Reference, error) {
	parsed, err := name.ParseReference(ref)
	if err != nil || IsLocal(ref) || strings.HasPrefix(ref, "/") || strings.HasPrefix(ref, ".") {
		shown := ref
		if at := strings.LastIndexByte(ref, '@'); at >= 0 && !strings.HasPrefix(ref[at:], "@sha256:") {
			shown = hiddenLogin + ref[at:] // it looks like USER:PASSWORD@HOST
		}
		return nil, fault.New(fault.Invalid, "%.200q is not an image reference: "+
			"want [HOST/]NAME[:TAG] in lower case, oci:DIR, oci-archive:FILE or docker-archive:FILE", shown)
	}
	if netrule.IsLoopback(parsed.Context().RegistryStr()) {
		return name.ParseReference(ref, name.Insecure)
	}
	return parsed, nil
}

// Scrub removes the login from text, in each form in which it is sent. As a method it would be public API.
func Scrub(l Login, text string) string {
	basic := base64.StdEncoding.EncodeToString([]byte(l.Username + ":" + l.Password))
	secrets := []string{basic, l.Password, l.IdentityToken, url.QueryEscape(l.IdentityToken), l.RegistryToken}
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, hiddenLogin)
		}
	}
	return text
}

// Canonical gives all spellings of a reference one name, in the short form that people type.
func Canonical(ref string) string {
	parsed, err := ParseRef(ref)
	if err != nil {
		return Absolute(ref)
	}
	short, isDefault := strings.CutPrefix(parsed.Name(), name.DefaultRegistry+"/")
	if isDefault && strings.Count(short, "/") == 1 {
		short = strings.TrimPrefix(short, "library/")
	}
	if again, err := ParseRef(short); err != nil || again.Name() != parsed.Name() {
		return parsed.Name()
	}
	return short
}
