package network

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/kosa8-vmm/kosa8/internal/dev/testcert"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
)

var placeholder = secret.Placeholder("KEY")

// A site is a guest that has the secret KEY for api.test, whose server also answers for other.test.
type site struct {
	*guest
	secrets *secret.Store
	server  *httptest.Server
	trusted *x509.CertPool // by the guest
	release chan struct{}
}

func newSite(t *testing.T, hostTrusts bool) *site {
	s := &site{secrets: must(secret.Open(t.TempDir())), release: make(chan struct{})}
	must(s.secrets.Set("KEY", "first", []string{"API.test."}))
	must(s.secrets.Set("UNGRANTED", "never", []string{"api.test"}))
	routes := http.NewServeMux()
	routes.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, strings.Join(strings.Fields(fmt.Sprintln(r.Header.Get("Key"), user, password, r.URL.RawQuery,
			string(body), r.Header.Get("X-Forwarded-For"))), " "))
	})
	routes.Handle("/away", http.RedirectHandler("https://other.test/", http.StatusFound))
	routes.HandleFunc("/stream", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "early")
		_ = http.NewResponseController(w).Flush()
		<-s.release
		fmt.Fprintln(w, strings.Repeat("late", 1<<20))
	})
	routes.Handle("/socket", websocket.Handler(func(conn *websocket.Conn) {
		fmt.Fprint(conn, conn.Request().Header.Get("Key"))
		_, _ = io.Copy(conn, conn)
	}))
	s.server = testcert.Serve(t, routes, "api.test", "other.test")
	w := &world{server: s.server.Listener.Addr().String(), names: map[string][]string{
		"api.test": {publicIP}, "other.test": {publicIP},
	}}
	outside := w.outside()
	if outside.Roots = testcert.Roots(); hostTrusts {
		outside.Roots = testcert.Roots(s.server)
	}
	s.trusted = testcert.Roots(s.server)
	s.trusted.AppendCertsFromPEM(must(s.secrets.Authority()))
	s.guest = newGuest(t, netrule.Rules{}, outside)
	policy := must(netrule.Rules{Secrets: []string{"KEY"}}.Compile())
	s.plugInto(t, Config{Policy: policy, Outside: outside, Secrets: s.secrets})
	return s
}

func (g *guest) dialName(ctx context.Context, _, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(address)
	addrs, err := g.resolver("udp").LookupNetIP(ctx, "ip4", host+".")
	if err != nil {
		return nil, err
	}
	return g.dial("tcp", net.JoinHostPort(addrs[0].Unmap().String(), port))
}

func (s *site) client(t *testing.T, http2 bool) *http.Client {
	transport := &http.Transport{
		DialContext: s.dialName, TLSClientConfig: &tls.Config{RootCAs: s.trusted}, ForceAttemptHTTP2: http2,
	}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

// ask sends the placeholder in a header, and returns the answer's text.
func ask(c *http.Client, url string, change func(*http.Request)) (http.Response, string) {
	request := must(http.NewRequest(http.MethodGet, url, nil))
	if request.Header.Set("Key", placeholder); change != nil {
		change(request)
	}
	response, err := c.Do(request)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	return *response, string(must(io.ReadAll(response.Body)))
}

func TestASecretGoesOnlyInHeadersToItsHost(t *testing.T) {
	for major, http2 := range map[int]bool{1: false, 2: true} {
		s := newSite(t, true)
		c := s.client(t, http2)
		expect := func(what, url, want string, change func(*http.Request)) *tls.ConnectionState {
			t.Helper()
			response, got := ask(c, url, change)
			if got != want || response.ProtoMajor != major {
				t.Errorf("%s: the server got %q over %s, want %q", what, got, response.Proto, want)
			}
			return response.TLS
		}
		expect("a header", "https://api.test/", "first", nil)
		expect(
			"Basic",
			"https://api.test/",
			"first me first",
			func(r *http.Request) { r.SetBasicAuth("me", placeholder) },
		)
		expect("query and body", "https://api.test/?a;"+placeholder, "first a;"+placeholder+" "+placeholder+" me",
			func(r *http.Request) {
				r.Method, r.Body = http.MethodPost, io.NopCloser(strings.NewReader(placeholder))
				r.Header.Set("X-Forwarded-For", "me")
			})
		expect("another's secret", "https://api.test/", secret.Placeholder("UNGRANTED"),
			func(r *http.Request) { r.Header.Set("Key", secret.Placeholder("UNGRANTED")) })
		for _, host := range []string{"other.test", "api.test:444", "api.test.other.test"} {
			expect("Host "+host, "https://api.test/", placeholder, func(r *http.Request) { r.Host = host })
		}
		expect("TRACE", "https://api.test/", placeholder, func(r *http.Request) { r.Method = http.MethodTrace })
		expect("another port", "https://api.test:8443/", placeholder, nil)
		if elsewhere := expect("a redirect", "https://api.test/away", placeholder, nil); !elsewhere.
			PeerCertificates[0].Equal(s.server.Certificate()) {
			t.Error("the gateway ended TLS for another name at the same address")
		}
		must(s.secrets.Set("KEY", "second", nil))
		expect("rotated, on the same connection", "https://api.test/", "second", nil)
		if err := s.secrets.Remove("KEY"); err != nil {
			t.Fatal(err)
		}
		expect("withdrawn", "https://api.test/", placeholder, nil)
		c.CloseIdleConnections()
		s.awaitNoConnections(t)
	}
}

func TestStreamsAndWebSocketsPassTheGateway(t *testing.T) {
	s := newSite(t, true)
	for _, http2 := range []bool{false, true} {
		response, err := s.client(t, http2).Get("https://api.test/stream")
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		lines := bufio.NewReader(response.Body)
		early := must(lines.ReadString('\n'))
		s.release <- struct{}{}
		if late := must(io.ReadAll(lines)); early != "early\n" || len(late) != 4<<20+1 {
			t.Errorf("got %q and %d bytes", early, len(late))
		}
	}
	config := must(websocket.NewConfig("wss://api.test/socket", "https://api.test"))
	config.Header.Set("Key", placeholder)
	secure := tls.Client(must(s.dialName(t.Context(), "", "api.test:443")),
		&tls.Config{ServerName: "api.test", RootCAs: s.trusted})
	socket := must(websocket.NewClient(config, secure))
	defer socket.Close()
	var greeting string
	if err := websocket.Message.Receive(socket, &greeting); err != nil || greeting != "first" {
		t.Errorf("got %q, %v", greeting, err)
	}
	expectEcho(t, socket, "ping")
}

func TestAServerThatCannotProveItsNameGetsNothing(t *testing.T) {
	s := newSite(t, false)
	response, text := ask(s.client(t, true), "https://api.test/", nil)
	refusals := s.network.Load().Refusals()
	if response.StatusCode != http.StatusBadGateway || !strings.Contains(text, "does not trust") ||
		strings.Contains(text, "first") || len(refusals) != 1 || refusals[0].Name != "api.test" {
		t.Errorf("got %s, %q and %v", response.Status, text, refusals)
	}
}

func TestASecretOpensNoEgressAndTouchesNoPlainText(t *testing.T) {
	s := newSite(t, true)
	w := &world{server: serve(t, echo), names: map[string][]string{"api.test": {publicIP}}}
	plug := func(rules netrule.Rules) {
		rules.Secrets = []string{"KEY"}
		s.plugInto(t, Config{Policy: must(rules.Compile()), Outside: w.outside(), Secrets: s.secrets})
	}
	plug(netrule.Rules{})
	conn := must(s.dialName(t.Context(), "", "api.test:443"))
	expectEcho(t, conn, "GET / HTTP/1.1\r\nHost: api.test\r\nKey: "+placeholder+"\r\n\r\n")
	conn.Close()
	plug(netrule.Rules{Allow: []string{"api.test:80"}})
	if _, err := s.dialName(t.Context(), "", "api.test:443"); err == nil {
		t.Error("a port that no rule allows was open")
	}
}
