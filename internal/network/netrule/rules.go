// Package netrule parses and judges addresses, ports and egress rules. It opens no connection and links no network
// stack, so every layer can use it.
package netrule

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	egressAny  = "any"
	egressDeny = "deny"
	// MaxRules bounds the entries, host ports and secrets of one sandbox together.
	MaxRules = 1024
)

// Rules say what a guest may reach, in the words that the user gave.
type Rules struct {
	// Egress is "any" or "deny". Empty means "deny" if Allow has entries, and otherwise "any".
	Egress string `json:"egress,omitempty"`
	// Allow holds names, wildcards (*.example.com), IPv4 addresses and CIDRs, each with an optional :PORT.
	Allow []string `json:"allow,omitempty"`
	// HostPorts are ports of the host's loopback that the guest may reach at HostName.
	HostPorts []uint16 `json:"host_ports,omitempty"`
	// Secrets names those that the gateway puts into the guest's requests.
	Secrets []string `json:"secrets,omitempty"`
}

// Policy is a checked set of rules. It never changes, so forks share it.
type Policy struct {
	deny      bool
	allow     []rule
	hostPorts []uint16
	secrets   []string
}

// rule has either a name or a prefix.
type rule struct {
	name   string // a wildcard is kept as its suffix, with the leading dot
	prefix netip.Prefix
	port   uint16 // 0 for all
}

// Compile checks the rules.
func (r Rules) Compile() (*Policy, error) {
	if r.Egress != "" && r.Egress != egressAny && r.Egress != egressDeny {
		return nil, fault.New(fault.Invalid, "egress %q is unknown: use any or deny", r.Egress)
	}
	if count := len(r.Allow) + len(r.HostPorts) + len(r.Secrets); count > MaxRules {
		return nil, fault.New(fault.Invalid,
			"%d network rules are more than the limit of %d: use wildcards or CIDRs", count, MaxRules)
	}
	if slices.Contains(r.HostPorts, 0) {
		return nil, fault.New(fault.Invalid, "host port 0 cannot be allowed: %w", errPort)
	}
	deny := r.Egress == egressDeny || r.Egress == "" && len(r.Allow) > 0
	p := &Policy{deny: deny, hostPorts: slices.Clone(r.HostPorts), secrets: slices.Clone(r.Secrets)}
	for _, name := range r.Secrets {
		if err := CheckSecretName(name); err != nil {
			return nil, err
		}
	}
	for _, text := range r.Allow {
		parsed, err := parseRule(strings.TrimSpace(text))
		if err != nil {
			return nil, fault.New(fault.Invalid, "egress rule %.300q: %w", text, err)
		}
		p.allow = append(p.allow, parsed)
	}
	return p, nil
}

// PublicOnly drops secrets, host ports and address rules, so that no more than the public internet is left.
func (r Rules) PublicOnly() Rules {
	if r.Egress == "" && len(r.Allow) > 0 {
		r.Egress = egressDeny
	}
	return Rules{Egress: r.Egress, Allow: slices.DeleteFunc(slices.Clone(r.Allow), IsAddress)}
}

// Denies reports whether a public address that no rule names is closed.
func (p *Policy) Denies() bool { return p.deny }

// Egress is "any" or "deny": what happens to a public address that no rule names.
func (p *Policy) Egress() string {
	if p.deny {
		return egressDeny
	}
	return egressAny
}

var (
	errPort     = errors.New("a port is a number from 1 to 65535")
	errHostRule = errors.New("the host is opened port by port: use --allow-host-port, and connect to " + HostName)
)

// IsAddress reports whether a rule gives an address or a CIDR. Such a rule can open the host's own addresses and its
// private network. A name cannot.
func IsAddress(rule string) bool {
	host, _, _ := strings.Cut(strings.TrimSpace(rule), ":")
	return host != "" && strings.Trim(host, "0123456789./") == ""
}

func parseRule(text string) (r rule, err error) {
	if strings.Contains(text, "://") {
		return r, errors.New("give a host, such as example.com:443, not a URL")
	}
	if strings.Count(text, ":") > 1 {
		return r, errors.New("sandboxes have no IPv6: give a name, an IPv4 address or a CIDR, and at most one port")
	}
	host, port, hasPort := strings.Cut(text, ":")
	if hasPort {
		number, err := ParsePort(port)
		if err != nil {
			return r, errPort
		}
		r.port = uint16(number)
	}
	if IsAddress(text) {
		r.prefix, err = parsePrefix(host)
		return r, err
	}
	base, wildcard := strings.CutPrefix(host, "*.")
	name, ok := CanonicalName(base)
	switch {
	case !ok:
		return r, errors.New("give a name (example.com, in punycode if it is not ASCII), " +
			"a wildcard (*.example.com), an address or a CIDR")
	case name == HostName || name == "localhost":
		return r, errHostRule
	case wildcard:
		name = "." + name
	}
	r.name = name
	return r, nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	if !strings.Contains(text, "/") {
		text += "/32"
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("give an IPv4 address such as 10.1.2.3, or a CIDR such as 10.1.0.0/16")
	}
	prefix = prefix.Masked()
	closed, ok := closedRangeOf(prefix.Addr())
	if ok && closed.opens == never && prefix.Bits() >= closed.prefix.Bits() {
		if prefix.Addr().IsLoopback() || prefix.Addr() == hostAddr {
			return prefix, errHostRule
		}
		return prefix, errors.New("no rule can open a " + closed.kind)
	}
	return prefix, nil
}

// CanonicalName returns a DNS name in lower case and without its final dot. What it accepts is safe to print.
func CanonicalName(name string) (string, bool) {
	name = strings.TrimSuffix(name, ".")
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > 63 || strings.ContainsFunc(label, foreignToNames) {
			return "", false
		}
	}
	return strings.ToLower(name), len(name) <= 253
}

func foreignToNames(c rune) bool {
	return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '-' && c != '_'
}

func (r rule) coversName(name string) bool {
	return r.name == name || strings.HasPrefix(r.name, ".") && strings.HasSuffix(name, r.name)
}

func (r rule) coversPort(port uint16) bool { return r.port == 0 || r.port == port }

// Resolves reports whether the guest may look up a canonical name.
func (p *Policy) Resolves(name string) bool {
	return !p.deny || slices.ContainsFunc(p.allow, func(r rule) bool { return r.coversName(name) })
}

// AllowsName reports whether a rule covers a canonical name and a port.
func (p *Policy) AllowsName(name string, port uint16) bool {
	return slices.ContainsFunc(p.allow, func(r rule) bool { return r.coversName(name) && r.coversPort(port) })
}

// allowsAddr reports whether an address rule with a prefix of at least minBits covers the destination.
func (p *Policy) allowsAddr(to netip.AddrPort, minBits int) bool {
	return slices.ContainsFunc(p.allow, func(r rule) bool {
		return r.prefix.Contains(to.Addr()) && r.prefix.Bits() >= minBits && r.coversPort(to.Port())
	})
}

// DenyReason says why the rules close a destination, and is empty if they do not. named is asked only when it matters
// whether an allowed name led there. checkOwn says that the destination is still closed if the address is the host's.
func (p *Policy) DenyReason(to netip.AddrPort, named func(netip.AddrPort) bool) (reason string, checkOwn bool) {
	closed, isClosed := closedRangeOf(to.Addr())
	switch {
	case to.Addr() == hostAddr && slices.Contains(p.hostPorts, to.Port()):
		return "", false
	case to.Addr() == hostAddr:
		return "host port is not allowed", false
	case isClosed && closed.opens == never:
		return closed.kind, false
	case p.allowsAddr(to, 32):
		return "", false
	case isClosed && (closed.opens == byAddress || !p.allowsAddr(to, closed.prefix.Bits())):
		return closed.kind, false
	case p.deny && !p.allowsAddr(to, 0) && !named(to):
		return "no egress rule allows it", false
	}
	return "", true
}
