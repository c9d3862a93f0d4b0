package netrule

import (
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

var secretName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,99}$`) })

// CheckSecretName refuses what cannot name a variable. It does not quote it, in case a value was given by mistake.
func CheckSecretName(name string) error {
	if !secretName().MatchString(name) {
		return fault.New(fault.Invalid, "a secret's name is that of a variable, such as API_KEY: "+
			"up to 100 letters, digits and underscores, not starting with a digit")
	}
	return nil
}

// ParseSecretHost reads HOST[:PORT], and returns it in the form that HostPort gives.
func ParseSecretHost(text string) (string, error) {
	refuse := func(why string) (string, error) {
		return "", fault.New(fault.Invalid, "the host %.300q: %s", text, why)
	}
	host, portText, hasPort := strings.Cut(strings.TrimSpace(text), ":")
	port, badPort := ParsePort(portText)
	if !hasPort {
		port, badPort = 443, nil
	}
	name, ok := CanonicalName(host)
	addr, notAddress := netip.ParseAddr(host)
	switch {
	case strings.Contains(text, "/"):
		return refuse("give only a name and a port, such as api.example.com:443")
	case !ok || IsAddress(host) && notAddress != nil:
		return refuse("give one whole name, in punycode if it is not ASCII, or an IPv4 address")
	case badPort != nil:
		return refuse(errPort.Error())
	case name == "localhost" || addr.IsLoopback():
		return refuse("a guest reaches this machine as " + HostName + ", with --allow-host-port")
	}
	return HostPort(name, uint16(port)), nil
}

// HostPort joins a canonical name, or an IPv4 address, and a port.
func HostPort(host string, port uint16) string { return host + ":" + strconv.Itoa(int(port)) }

// Secrets names those that the guest was granted. The slice must not be changed.
func (p *Policy) Secrets() []string { return p.secrets }
