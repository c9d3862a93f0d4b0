package network

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	maxQuerySize   = 4096
	plainUDPAnswer = 512 // RFC 1035, section 4.2.1
	maxUDPAnswer   = 4096
	maxRecords     = 64
	answerTTL      = 30 // seconds; the host's resolver does not tell us the real one
	dnsIdle        = 30 * time.Second
)

var dnsServer = netip.AddrPortFrom(gatewayAddr, 53)

// beginQuery takes one of the slots for queries in flight.
func (n *Network) beginQuery() bool {
	ok := n.queries.TryAcquire(1)
	if !ok {
		n.refusals.add(Refusal{Protocol: "dns", Target: dnsServer.String(), Reason: "too many queries at once"})
	}
	return ok
}

// inputDNS drops a query past the limit: resolvers ask again after silence, but give up on an error.
func (n *Network) inputDNS(id flowID, query []byte) {
	if len(query) > maxQuerySize || !n.beginQuery() {
		return
	}
	query = slices.Clone(query)
	n.spawn(func() {
		defer n.queries.Release(1)
		if reply := n.answer(query, false); reply != nil {
			n.sendUDP(id, reply)
		}
	})
}

// serveDNS answers queries over TCP, one after another.
func (n *Network) serveDNS(guest *guestConn) {
	for {
		_ = guest.SetDeadline(time.Now().Add(dnsIdle)) // cannot fail
		var size uint16
		err := binary.Read(guest, binary.BigEndian, &size)
		if errors.Is(err, io.EOF) && guest.CloseWrite() == nil {
			return
		}
		if err != nil || size > maxQuerySize || !n.answerOnStream(guest, size) {
			guest.Abort()
			return
		}
	}
}

func (n *Network) answerOnStream(stream io.ReadWriter, size uint16) bool {
	query := make([]byte, size)
	if _, err := io.ReadFull(stream, query); err != nil || !n.beginQuery() {
		return false
	}
	reply := n.answer(query, true)
	n.queries.Release(1)
	if reply == nil {
		return false
	}
	_, err := stream.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	return err == nil
}

// answer returns the reply to a query, or nil if it deserves none. No byte of the query but a checked name leaves
// the process.
func (n *Network) answer(raw []byte, overTCP bool) []byte {
	var parser dnsmessage.Parser
	head, err := parser.Start(raw)
	if err != nil || head.Response {
		return nil
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: head.ID, Response: true, OpCode: head.OpCode,
		RecursionDesired: head.RecursionDesired, RecursionAvailable: true,
	}}
	limit := plainUDPAnswer
	question, err := parser.Question()
	switch {
	case err != nil || !errors.Is(parser.SkipQuestion(), dnsmessage.ErrSectionDone):
		reply.RCode = dnsmessage.RCodeFormatError
	case head.OpCode != 0 || question.Class != dnsmessage.ClassINET:
		reply.Questions, reply.RCode = []dnsmessage.Question{question}, dnsmessage.RCodeNotImplemented
	default:
		reply.Questions = []dnsmessage.Question{question}
		reply.Answers, reply.RCode = n.resolve(question)
		if size, ok := ednsSize(&parser); ok {
			limit = min(max(size, plainUDPAnswer), maxUDPAnswer)
			opt := dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName("."), Class: maxUDPAnswer}
			reply.Additionals = []dnsmessage.Resource{{Header: opt, Body: &dnsmessage.OPTResource{}}}
		}
	}
	if overTCP {
		limit = math.MaxUint16
	}
	packed, err := reply.Pack()
	if err == nil && len(packed) <= limit {
		return packed
	}
	reply.Answers, reply.Truncated = nil, err == nil
	if err != nil {
		reply.RCode = dnsmessage.RCodeServerFailure
	}
	packed, _ = reply.Pack() // nil if even the question cannot be written
	return packed
}

// ednsSize returns the size of UDP answer that the asker says it can take.
func ednsSize(parser *dnsmessage.Parser) (int, bool) {
	if parser.SkipAllAnswers() != nil || parser.SkipAllAuthorities() != nil {
		return 0, false
	}
	extra, err := parser.AdditionalHeader()
	return int(extra.Class), err == nil && extra.Type == dnsmessage.TypeOPT
}

func (n *Network) resolve(question dnsmessage.Question) ([]dnsmessage.Resource, dnsmessage.RCode) {
	name, ok := netrule.CanonicalName(question.Name.String())
	var records []dnsmessage.ResourceBody
	var err error
	switch {
	case !ok:
		return nil, dnsmessage.RCodeNameError
	case name == netrule.HostName:
		if question.Type == dnsmessage.TypeA {
			records = append(records, &dnsmessage.AResource{A: hostAddr.As4()})
		}
	case strings.HasSuffix(name, ".kosa8.internal"), strings.HasSuffix(name, ".in-addr.arpa"):
		return nil, dnsmessage.RCodeNameError
	case !n.policy.Resolves(name):
		n.refusals.add(Refusal{Protocol: "dns", Target: name, Reason: "no egress rule allows it"})
		return nil, dnsmessage.RCodeNameError
	default:
		records, err = n.lookUp(name, question.Type)
	}
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		// The resolver reports a missing name and a missing record alike. Only for addresses is the first likelier.
		if question.Type == dnsmessage.TypeA {
			return nil, dnsmessage.RCodeNameError
		}
	} else if err != nil {
		return nil, dnsmessage.RCodeServerFailure
	}
	var answers []dnsmessage.Resource
	for _, body := range records[:min(len(records), maxRecords)] {
		head := dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: answerTTL}
		answers = append(answers, dnsmessage.Resource{Header: head, Body: body})
	}
	return answers, dnsmessage.RCodeSuccess
}

// lookUpAddrs makes an address up for a name that only the proxy may know.
func (n *Network) lookUpAddrs(ctx context.Context, name string) ([]netip.Addr, error) {
	if !n.isProxied(name) {
		return n.outside.Resolver.LookupNetIP(ctx, "ip4", name)
	}
	ctx, cancel := context.WithTimeout(ctx, proxiedLookupTimeout)
	defer cancel()
	if addrs, err := n.outside.Resolver.LookupNetIP(ctx, "ip4", name); err == nil {
		return addrs, nil
	}
	return []netip.Addr{n.standIn(name)}, nil
}

// lookUp finds no records of the types that it does not know. That includes AAAA, as the guest has no IPv6 route.
func (n *Network) lookUp(name string, kind dnsmessage.Type) (records []dnsmessage.ResourceBody, _ error) {
	ctx, cancel := context.WithTimeout(n.ctx, lookupTimeout)
	defer cancel()
	if kind == dnsmessage.TypeA {
		addrs, err := n.lookUpAddrs(ctx, name)
		for _, addr := range addrs {
			if addr = addr.Unmap(); addr.Is4() && len(records) < maxRecords {
				records = append(records, &dnsmessage.AResource{A: addr.As4()})
				if n.policy.Denies() || len(n.policy.Secrets()) > 0 || n.outside.Proxy != nil {
					n.learn(binding{name, addr})
				}
			}
		}
		return records, err
	}
	resolver, ok := n.outside.Resolver.(recordResolver)
	if !ok {
		return nil, nil
	}
	switch kind {
	case dnsmessage.TypeTXT:
		texts, err := resolver.LookupTXT(ctx, name)
		for _, text := range texts {
			var parts []string
			for ; len(text) > math.MaxUint8; text = text[math.MaxUint8:] {
				parts = append(parts, text[:math.MaxUint8])
			}
			records = append(records, &dnsmessage.TXTResource{TXT: append(parts, text)})
		}
		return records, err
	case dnsmessage.TypeMX:
		exchanges, err := resolver.LookupMX(ctx, name)
		for _, mx := range exchanges {
			if host, err := dnsmessage.NewName(mx.Host); err == nil {
				records = append(records, &dnsmessage.MXResource{Pref: mx.Pref, MX: host})
			}
		}
		return records, err
	case dnsmessage.TypeSRV:
		_, services, err := resolver.LookupSRV(ctx, "", "", name)
		for _, srv := range services {
			if host, err := dnsmessage.NewName(srv.Target); err == nil {
				body := dnsmessage.SRVResource{Priority: srv.Priority, Weight: srv.Weight, Port: srv.Port, Target: host}
				records = append(records, &body)
			}
		}
		return records, err
	}
	return nil, nil
}
