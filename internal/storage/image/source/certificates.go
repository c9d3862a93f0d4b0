package source

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// certificateFolders are where Docker, Docker Desktop and rootless Docker keep certs.d.
func certificateFolders() []string {
	folders := []string{"/etc/docker"}
	if home, err := os.UserHomeDir(); err == nil {
		folders = append(folders, filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), home+"/.config"), "docker"),
			filepath.Join(home, ".docker"))
	}
	if config := os.Getenv("DOCKER_CONFIG"); config != "" {
		folders = append(folders, config)
	}
	return folders
}

// addCertificates reads a registry's authorities (*.crt) and the client's certificate (*.cert with its *.key).
// A folder that this user may not list is passed over, as root's often is.
func addCertificates(login *Login, host string) error {
	for _, folder := range certificateFolders() {
		folder = filepath.Join(folder, "certs.d", host)
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			var data, key []byte
			var err error
			switch path := filepath.Join(folder, entry.Name()); filepath.Ext(path) {
			case ".crt":
				data, err = os.ReadFile(path)
				login.Authorities += string(data) + "\n"
			case ".cert":
				if data, err = os.ReadFile(path); err == nil {
					key, err = os.ReadFile(strings.TrimSuffix(path, ".cert") + ".key")
				}
				if err == nil {
					login.Certificate = string(data) + "\n" + string(key)
				}
			}
			if err != nil {
				return fault.New(fault.Unauthorized, "cannot read a certificate for %s: %w", host, err)
			}
		}
	}
	return nil
}

// FindAuthorities returns, in PEM, those that certs.d has for a registry and that can be read.
func FindAuthorities(host string) string {
	var login Login
	_ = addCertificates(&login, host) // a key that cannot be read is no loss here
	return login.Authorities
}
