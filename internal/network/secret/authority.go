package secret

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// An authority lives on inside snapshots.
	authorityLife = 30 * 365 * 24 * time.Hour
	leafLife      = 30 * 24 * time.Hour
	// clockSlack allows for a guest whose clock is behind.
	clockSlack = 24 * time.Hour
)

func newAuthority() (string, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "kosa8 gateway " + rand.Text()[:8]}, NotAfter: time.Now().Add(authorityLife),
		IsCA: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	issued, err := issue(template, nil)
	if err != nil {
		return "", err
	}
	key, err := x509.MarshalPKCS8PrivateKey(issued.PrivateKey)
	return string(encode(issued)) + string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})), err
}

func encode(c *tls.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]})
}

// issue makes a key and its certificate, which without a signer signs itself.
func issue(template *x509.Certificate, signer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template.NotBefore, template.BasicConstraintsValid = time.Now().Add(-clockSlack), true
	if signer == nil {
		signer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

func (s *Store) authority() (*tls.Certificate, error) {
	both := []byte(s.current.Load().Authority)
	pair, err := tls.X509KeyPair(both, both)
	if err != nil {
		return nil, fault.New(fault.NotFound, "the gateway has no authority; `kosa8 secret set` makes one")
	}
	return &pair, nil
}

// Authority returns the certificate that guests must trust, in PEM. The first Set makes it.
func (s *Store) Authority() ([]byte, error) {
	authority, err := s.authority()
	if err != nil {
		return nil, err
	}
	return encode(authority), nil
}

// Certificate returns the gateway's own for a name or an address that a secret has among its hosts.
func (s *Store) Certificate(host string) (*tls.Certificate, error) {
	if kept, ok := s.leaves.Load(host); ok && time.Until(kept.(*tls.Certificate).Leaf.NotAfter) > clockSlack {
		return kept.(*tls.Certificate), nil
	}
	authority, err := s.authority()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"kosa8 gateway"}}, NotAfter: time.Now().Add(leafLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if address := net.ParseIP(host); address != nil {
		template.IPAddresses = []net.IP{address}
	} else {
		template.DNSNames = []string{host}
	}
	leaf, err := issue(template, authority)
	if err == nil {
		s.leaves.Store(host, leaf)
	}
	return leaf, err
}
