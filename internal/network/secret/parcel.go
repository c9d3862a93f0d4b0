package secret

import "errors"

// Folder is where a home keeps its Store.
const Folder = "secrets"

// SystemBundles are where systems keep their authorities.
var SystemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem",
}

// A Parcel carries secrets to another home.
type Parcel struct {
	// Authority, if given, is the one that programs in the guest already trust, with its key.
	Authority string   `json:"authority,omitempty"`
	Secrets   []Packed `json:"secrets,omitempty"`
}

// Packed is a secret with its value.
type Packed struct {
	Name  string   `json:"name"`
	Value string   `json:"value"`
	Hosts []string `json:"hosts"`
}

// Pack reads those of some secrets that a Store has, which another process may have open.
func Pack(dir string, names []string) (Parcel, error) {
	s, err := read(dir)
	if err != nil {
		return Parcel{}, err
	}
	stored := s.current.Load()
	parcel := Parcel{Authority: stored.Authority}
	for _, name := range names {
		if e, has := stored.Secrets[name]; has {
			parcel.Secrets = append(parcel.Secrets, Packed{name, e.Value, e.Hosts})
		}
	}
	return parcel, s.damage
}

// Unpack stores a parcel in a new Store.
func Unpack(dir string, parcel Parcel) error {
	s, err := Open(dir)
	if err != nil {
		return err
	}
	err = s.update(func(c *contents) (err error) {
		// A guest whose secrets have all been withdrawn is still given an authority to trust.
		if c.Authority = parcel.Authority; c.Authority == "" {
			c.Authority, err = newAuthority()
		}
		return err
	})
	for _, secret := range parcel.Secrets {
		_, failed := s.Set(secret.Name, secret.Value, secret.Hosts)
		err = errors.Join(err, failed)
	}
	return err
}
