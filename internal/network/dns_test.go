package network

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// resolver is a stub resolver inside the guest. With "udp" it still moves to TCP for a truncated answer.
func (g *guest) resolver(first string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(_ context.Context, network, _ string) (net.Conn, error) {
		if first == "tcp" {
			network = first
		}
		return g.dial(network, dnsServer.String())
	}}
}

func query(name string, kind dnsmessage.Type, edns dnsmessage.Class) []byte {
	message := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: 7},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}},
	}
	if edns != 0 {
		head := dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName("."), Class: edns}
		message.Additionals = []dnsmessage.Resource{{Header: head, Body: &dnsmessage.OPTResource{}}}
	}
	return must(message.Pack())
}

func namedWorld() *world {
	w := &world{
		names: map[string][]string{"a.test": {publicIP, "2001:db8::1"}, "txt a.test": {strings.Repeat("t", 2000)}},
	}
	for i := range 100 {
		w.names["many.test"] = append(w.names["many.test"], fmt.Sprintf("203.0.113.%d", i))
	}
	return w
}

func TestGuestResolver(t *testing.T) {
	g := newGuest(t, netrule.Rules{}, namedWorld().outside())
	for _, network := range []string{"udp", "tcp"} {
		r, ctx := g.resolver(network), t.Context()
		_, services, err := r.LookupSRV(ctx, "mongodb", "tcp", "a.test.")
		got := fmt.Sprint(must(r.LookupHost(ctx, "a.test.")), must(r.LookupHost(ctx, netrule.HostName+".")),
			len(must(r.LookupTXT(ctx, "a.test."))[0]), *must(r.LookupMX(ctx, "a.test."))[0], *must(services, err)[0])
		if want := "[203.0.113.7] [192.168.127.254] 2000 {mail.a.test. 5} {db.test. 27017 0 0}"; got != want {
			t.Errorf("over %s: %s, want %s", network, got, want)
		}
	}
	g.awaitNoConnections(t)
}

func TestAnswers(t *testing.T) {
	n := newJudge(t, netrule.Rules{}, namedWorld())
	for i, c := range []struct {
		query     []byte
		code      dnsmessage.RCode
		answers   int
		truncated bool
	}{
		{query: query("A.Test.", dnsmessage.TypeA, 0), answers: 1},
		{query: query("a.test.", dnsmessage.TypeAAAA, 0)},
		{query: query("a.test.", 65, 0)},
		{query: query(netrule.HostName+".", dnsmessage.TypeAAAA, 0)},
		{query: query("many.test.", dnsmessage.TypeA, 0), truncated: true},
		{query: query("many.test.", dnsmessage.TypeA, 1232), answers: maxRecords},
		{query: query("missing.test.", dnsmessage.TypeA, 0), code: dnsmessage.RCodeNameError},
		{query: query("a\x1b.test.", dnsmessage.TypeA, 0), code: dnsmessage.RCodeNameError},
		{query: query("1.0.0.10.in-addr.arpa.", dnsmessage.TypePTR, 0), code: dnsmessage.RCodeNameError},
		{query: query("broken.test.", dnsmessage.TypeA, 0), code: dnsmessage.RCodeServerFailure},
		{query: query("a.test.", dnsmessage.TypeA, 0)[:15], code: dnsmessage.RCodeFormatError},
	} {
		var reply dnsmessage.Message
		err := reply.Unpack(n.answer(c.query, false))
		if err != nil || reply.ID != 7 || reply.RCode != c.code || len(reply.Answers) != c.answers ||
			reply.Truncated != c.truncated {
			t.Errorf("query %d: %+v with %d answers, %v", i, reply.Header, len(reply.Answers), err)
		}
	}
}

type stuckResolver struct{ calls atomic.Int32 }

func (r *stuckResolver) LookupNetIP(ctx context.Context, _, _ string) ([]netip.Addr, error) {
	r.calls.Add(1)
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestQueryLimit(t *testing.T) {
	stuck, n := new(stuckResolver), newJudge(t, netrule.Rules{}, new(world))
	n.outside.Resolver = stuck
	for range maxQueries + 5 {
		n.Input(udpFrame(netrule.GatewayAddr, 53, query("a.test.", dnsmessage.TypeA, 0)))
	}
	n.Close()
	if refusals := n.Refusals(); stuck.calls.Load() != maxQueries || len(refusals) != 1 || refusals[0].Count != 5 {
		t.Fatalf("%d lookups, refusals %v", stuck.calls.Load(), refusals)
	}
}

func FuzzDNS(f *testing.F) {
	f.Add(query("a.test.", dnsmessage.TypeTXT, 4096), true)
	f.Add(query("many.test.", dnsmessage.TypeA, 0), false)
	f.Add(query("other.example.", dnsmessage.TypeSRV, 0), false)
	w := namedWorld()
	n := newJudge(f, allow("*.test"), w)
	f.Fuzz(func(t *testing.T, raw []byte, overTCP bool) {
		w.looked = nil
		if packed := n.answer(raw, overTCP); packed != nil {
			var reply dnsmessage.Message
			if err := reply.Unpack(packed); err != nil || !reply.Response || !overTCP && len(packed) > maxUDPAnswer {
				t.Fatalf("reply %x: %v", packed, err)
			}
		}
		for _, name := range w.looked {
			if !strings.HasSuffix(name, ".test") {
				t.Fatalf("looked up %q", name)
			}
		}
	})
}
