package network

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/http/httpproxy"

	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// behindProxy returns a guest, and a function that says how it reaches HOST:PORT. The proxy plays every server itself,
// and refuses port 22 and blocked.test.
func behindProxy(t *testing.T, rules netrule.Rules) (_ *guest, way func(address string) string) {
	var mu sync.Mutex
	var asked []string
	proxy := serve(t, func(conn *net.TCPConn) {
		request := must(http.ReadRequest(bufio.NewReader(conn)))
		mu.Lock()
		asked = append(asked, request.Host)
		mu.Unlock()
		if request.Header.Get("Proxy-Authorization") != "Basic bWU6cEBzcw==" ||
			strings.HasSuffix(request.Host, ":22") ||
			strings.HasPrefix(request.Host, "blocked") {
			fmt.Fprint(conn, "HTTP/1.1 403 \x1b[2J\r\n\r\n")
			return
		}
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\nproxy to %s", request.Host) // in one segment
	})
	w := &world{server: serve(t, func(conn *net.TCPConn) { fmt.Fprint(conn, "direct") }), names: map[string][]string{
		"a.test": {publicIP}, "b.test": {publicIP}, "blocked.test": {"203.0.113.8"}, "near.corp.test": {"203.0.113.9"},
		"private.test": {"10.1.1.1"}, "metadata.test": {"169.254.169.254"},
	}}
	outside := w.outside()
	outside.Proxy = (&httpproxy.Config{HTTPSProxy: "http://me:p%40ss@" + proxy, NoProxy: ".corp.test"}).ProxyFunc()
	g := newGuest(t, rules, outside)
	return g, func(address string) string {
		mu.Lock()
		asked = nil
		mu.Unlock()
		var conn net.Conn
		var err error
		if strings.HasPrefix(address, publicIP) {
			conn, err = g.dial("tcp", address)
		} else {
			conn, err = g.dialName(t.Context(), "", address)
		}
		if mu.Lock(); err != nil {
			defer mu.Unlock()
			return fmt.Sprint("refused", asked)
		}
		mu.Unlock()
		defer conn.Close()
		return string(must(io.ReadAll(conn)))
	}
}

func TestProxy(t *testing.T) {
	for _, c := range []struct {
		rules netrule.Rules
		ways  [][2]string
	}{
		{netrule.Rules{HostPorts: []uint16{8080}}, [][2]string{
			{publicIP + ":443", "proxy to " + publicIP + ":443"},
			{"a.test:443", "proxy to a.test:443"},
			{"b.test:5432", "proxy to b.test:5432"},
			{"a.test:443", "proxy to a.test:443"},
			{"only-the-proxy-knows.test:443", "proxy to only-the-proxy-knows.test:443"},
			{"a.test:22", "direct"},
			{"near.corp.test:443", "direct"},
			{netrule.HostName + ":8080", "direct"},
			{"only-the-proxy-knows.test:22", "refused[only-the-proxy-knows.test:22]"},
			{"blocked.test:443", "refused[blocked.test:443]"},
			{"private.test:443", "refused[]"},
			{"metadata.test:443", "refused[]"},
			{"metadata.google.internal:443", "refused[]"},
			{"0x7f.1:443", "refused[]"},
			{"intranet:443", "refused[]"},
		}},
		{netrule.Rules{Allow: []string{"a.test:443", "b.test:80", "unknown.test:443"}}, [][2]string{
			{publicIP + ":443", "refused[]"},
			{"a.test:443", "proxy to a.test:443"},
			{"b.test:443", "proxy to a.test:443"},
			{"a.test:8443", "refused[]"},
			{"unknown.test:443", "proxy to unknown.test:443"},
			{"unknown.test:80", "refused[]"},
			{"elsewhere.test:443", "refused[]"},
		}},
	} {
		g, way := behindProxy(t, c.rules)
		for _, want := range c.ways {
			if got := way(want[0]); got != want[1] {
				t.Errorf("with %v, %s: got %q, want %q", c.rules, want[0], got, want[1])
			}
		}
		told := slices.ContainsFunc(g.network.Load().Refusals(), func(r Refusal) bool {
			return r.Name == "blocked.test" && r.Reason == "the proxy refused it: 403 Forbidden"
		})
		if told != (c.rules.Allow == nil) {
			t.Errorf("the refusals are %v", g.network.Load().Refusals())
		}
	}
}
