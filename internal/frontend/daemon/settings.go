package daemon

import (
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
)

// settingsName is a file of variables that hold however the daemon was started. Anything that could loosen the
// daemon's confinement is left out, since the daemon itself can write the file.
const settingsName = "daemon.env"

var settable = []string{"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SSL_CERT_FILE"}

// applySettings puts a home's settings in the environment, in place of those that the daemon was started with.
func applySettings(home string) error {
	path := filepath.Join(home, settingsName)
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fault.New(fault.Invalid, "%w", err)
	}
	defer file.Close()
	settings, err := textfile.ParseEnv(path, file, os.LookupEnv)
	if err != nil {
		return err
	}
	for _, setting := range settings {
		given, value, _ := strings.Cut(setting, "=")
		name := strings.ToUpper(given)
		if !slices.Contains(settable, name) {
			return fault.New(
				fault.Invalid,
				"%s: %.100q is no setting; there are %s",
				path,
				given,
				strings.Join(settable, ", "),
			)
		}
		if name == "SSL_CERT_FILE" && value != "" {
			if !filepath.IsAbs(value) {
				value = filepath.Join(home, value)
			}
			if _, err := os.ReadFile(value); err != nil {
				return fault.New(
					fault.Invalid,
					"%s: %w; put the file in %s, which the daemon may read",
					path,
					err,
					home,
				)
			}
		}
		if err := errors.Join(os.Unsetenv(strings.ToLower(name)), os.Setenv(name, value)); err != nil {
			return err
		}
	}
	return nil
}

// GuestProxy is the environment's HTTPS_PROXY, or nil.
func GuestProxy() func(*url.URL) (*url.URL, error) {
	if config := httpproxy.FromEnvironment(); config.HTTPSProxy != "" {
		return config.ProxyFunc()
	}
	return nil
}
