package daemon

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func (d *testDaemon) askTCP(line string, headers ...string) answer {
	d.t.Helper()
	conn := limited(d.t, get(net.Dial("tcp", strings.TrimPrefix(d.status().Listen, "http://")))(d.t))
	a, _ := send(d.t, conn, line, "", headers...)
	return a
}

func TestTCPOptionsAreCheckedBeforeAnythingListens(t *testing.T) {
	for want, options := range map[string]Options{
		"KOSA8_TOKEN":       {Listen: "127.0.0.1:0"},
		"at least 16":       {Listen: "127.0.0.1:0", Token: "short"},
		"no spaces":         {Listen: "127.0.0.1:0", Token: testToken + "\n"},
		"HOST:PORT":         {Listen: "7070", Token: testToken},
		"needs a TLS":       {Listen: ":7070", Token: testToken},
		"not a loopback":    {Listen: "build.example:7070", Token: testToken},
		"both a cert":       {Listen: "127.0.0.1:0", Token: testToken, TLSKey: "key.pem"},
		"no such file":      {Listen: "127.0.0.1:0", Token: testToken, TLSCert: "missing.pem", TLSKey: "missing.pem"},
		"address to listen": {TLSCert: "cert.pem", TLSKey: "key.pem"},
	} {
		if _, err := options.checkTCP(); fault.CodeOf(err) != fault.Invalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v, want %q", options, err, want)
		}
	}
	if _, err := launch(t, Options{Listen: "127.0.0.1:0"}); fault.CodeOf(err) != fault.Invalid {
		t.Errorf("Run without a token gave %v", err)
	}
}

func TestTCPNeedsTheTokenOnEveryRoute(t *testing.T) {
	d := start(t, Options{Listen: "127.0.0.1:0", Token: testToken})
	d.askTCP("GET /v1/status", "Authorization: bearer "+testToken).expect(t, "", `"running":true`)
	for _, wrong := range []string{
		"", "Bearer", "Bearer " + testToken[1:], "Bearer " + testToken + "x", "Basic " + testToken, testToken,
	} {
		a := d.askTCP("GET /v1/status", "Authorization: "+wrong)
		if a.expect(t, fault.Unauthorized, "KOSA8_TOKEN"); a.status != http.StatusUnauthorized ||
			a.header.Get(wire.VersionHeader) != "" {
			t.Errorf("%q got %d, %v", wrong, a.status, a.header)
		}
	}
	d.askTCP("GET "+wire.MetricsPath).expect(t, fault.Unauthorized, "")
	for _, route := range wire.Routes {
		d.askTCP(route.Method+" "+named(route), "Upgrade: "+wire.Protocol).expect(t, fault.Unauthorized, "")
	}
}

func TestBrowsersAreRefused(t *testing.T) {
	d := start(t, Options{Listen: "127.0.0.1:0", Token: testToken})
	for _, header := range []string{
		"Origin: http://localhost", "Origin: null", "Origin:", "Sec-Fetch-Site: same-origin",
		"Host: rebound.example:80",
	} {
		d.askTCP("GET /v1/sandboxes", header, "Authorization: Bearer "+testToken).expect(t, fault.Forbidden, "")
	}
	d.ask("GET /v1/sandboxes", "", "Origin: https://site.example").expect(t, fault.Forbidden, "browsers")
	// Node's fetch sends this, and no browser sends it alone.
	d.ask("GET /v1/sandboxes", "", "Host: anything", "Sec-Fetch-Mode: cors").expect(t, "", "[]")
}

func TestSocketServesOnlyItsOwner(t *testing.T) {
	d := startServer(t, func(s *server) { s.owner, s.token = s.owner+1, testToken })
	d.ask("GET /v1/status", "", "Authorization: Bearer "+testToken).expect(t, fault.Forbidden, "belongs to user")
}

func TestSilentClientsAreDropped(t *testing.T) {
	d := startServer(t, func(s *server) { s.timeout = 200 * time.Millisecond })
	for sent, want := range map[string]string{
		"GET /v1/status HTTP/1.1\r\n": "",
		"POST /v1/prune HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{": "cannot read the request",
		"POST /v1/images/import HTTP/1.1\r\nHost: localhost\r\n" +
			"Upgrade: kosa8-stream\r\n\r\nQ": "must begin with its request",
	} {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			conn := d.dial()
			get(io.WriteString(conn, sent))(t)
			if got := get(io.ReadAll(conn))(t); !strings.Contains(string(got), want) {
				t.Errorf("%q got %q", sent, got)
			}
		})
	}
}

func TestSizeLimits(t *testing.T) {
	d := start(t, Options{})
	a := d.ask("POST /v1/prune", strings.Repeat(" ", wire.MaxRequest+1))
	if a.expect(t, fault.Exhausted, "16MiB"); a.status != http.StatusRequestEntityTooLarge {
		t.Errorf("a large body got the status %d", a.status)
	}
	if a := d.ask(
		"GET /v1/status",
		"",
		"Padding: "+strings.Repeat("x", 2*maxHeaderBytes),
	); a.status != http.StatusRequestHeaderFieldsTooLarge {
		t.Errorf("a large header got the status %d", a.status)
	}

	s := d.upgrade(wire.ImportImage.Path)
	get(io.WriteString(s.conn, "Q\x7f\x00\x00\x00"))(t)
	s.last().expect(t, fault.Exhausted, "16MiB")

	s = d.stream(wire.ImportImage.Path, "")
	get(io.WriteString(s.conn, "Y\x7f\x00\x00\x00"))(t)
	s.last().expect(t, fault.Exhausted, "16MiB")

	s = d.stream(wire.ImportImage.Path, "")
	s.put(wire.KindInput, strings.Repeat("x", wire.MaxChunk+1))
	s.last().expect(t, fault.Invalid, "at most 262144 bytes")
}
