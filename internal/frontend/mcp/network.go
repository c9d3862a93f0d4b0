package mcp

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// guards reports whether the pull of an image must keep to public addresses.
func (g *grants) guards(image string) bool {
	if image == "" || source.IsLocal(image) {
		return false
	}
	ref, err := source.ParseRef(image)
	if err != nil {
		return true
	}
	host := ref.Context().RegistryStr()
	_, port, _ := net.SplitHostPort(host)
	number, _ := strconv.Atoi(port)
	return !slices.ContainsFunc(g.Registries, func(allowed string) bool { return strings.EqualFold(allowed, host) }) &&
		(!netrule.IsLoopback(host) || !slices.Contains(g.HostPorts, number))
}

func (g *grants) policy() string { return fmt.Sprintf("%s, and allow %q", g.Egress, g.EgressAllow) }

// checkEgress refuses other rules than the fixed ones. Without those it refuses address rules, which can open the
// host's own addresses and its private network. A name cannot.
func (g *grants) checkEgress(egress string, rules []string) error {
	if g.Egress != "" {
		if egress != "" && egress != g.Egress || len(rules) > 0 && !slices.Equal(rules, g.EgressAllow) {
			return fault.New(fault.Forbidden,
				"this server's user has fixed egress (%s); leave out egress and egress_allow", g.policy())
		}
		return nil
	}
	if i := slices.IndexFunc(rules, netrule.IsAddress); i >= 0 {
		return fault.New(fault.Forbidden, "the rule %q is not a host name; "+
			"this server takes no address rules, since they can open the host and its network", rules[i])
	}
	return nil
}

func (g *grants) checkSecrets(names []string) error {
	for _, name := range names {
		if !slices.Contains(g.Secrets, name) {
			return fault.New(fault.Forbidden, "this server was not given the secret %.100q; "+
				"its user can allow it with kosa8 mcp serve --allow-secret NAME", name)
		}
	}
	return nil
}

// checkConfined keeps the client from a sandbox that someone else made with wider rules than the fixed ones.
func (s *server) checkConfined(ctx context.Context, name string) error {
	if s.Egress == "" {
		return nil
	}
	details, err := s.client.Sandbox(name).Inspect(ctx)
	if err == nil && !s.covers(details.Egress, details.EgressAllow) {
		err = fault.New(fault.Forbidden,
			"sandbox %s can reach more than this server allows (%s); create one of your own", name, s.policy())
	}
	return err
}

func (g *grants) covers(egress string, rules []string) bool {
	open := g.Egress == "any"
	return (open || egress == g.Egress) && !slices.ContainsFunc(rules, func(rule string) bool {
		return !slices.Contains(g.EgressAllow, rule) && (!open || netrule.IsAddress(rule))
	})
}
