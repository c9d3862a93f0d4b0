package daemon

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

const (
	testToken = "correct-horse-battery-staple"
	// waitTimeout bounds a wait for something that must happen.
	waitTimeout = time.Minute
)

// A testDaemon has no guest bundle, so it makes no machine on any host.
type testDaemon struct {
	t      testing.TB
	home   string
	cancel func()
	wait   func() error // for Run to return
}

func launch(t testing.TB, options Options) (_ *testDaemon, err error) {
	options.Home, options.Bundle = cmp.Or(options.Home, t.TempDir()), filepath.Join(t.TempDir(), "no-bundle")
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan struct{}), make(chan error, 1)
	options.Ready = func() { close(ready) }
	go func() { ended <- Run(ctx, options) }()
	select {
	case err := <-ended:
		cancel()
		return nil, err
	case <-ready:
	}
	d := &testDaemon{t, options.Home, cancel, sync.OnceValue(func() error { return <-ended })}
	t.Cleanup(func() { cancel(); _ = d.wait() })
	return d, nil
}

func start(t testing.TB, options Options) *testDaemon {
	t.Helper()
	return get(launch(t, options))(t)
}

// startServer is start for tests that change the server, or give it routes of their own.
func startServer(t testing.TB, change func(*server)) *testDaemon {
	h := get(claim(t.Context(), t.TempDir()))(t)
	s := get(
		newServer(
			sandbox.Options{
				Home:   h.dir,
				Bundle: filepath.Join(h.dir, "no-bundle"),
				Logger: slog.New(slog.DiscardHandler),
			},
		),
	)(
		t,
	)
	change(s)
	socket := get(h.listen())(t)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- s.run(ctx, h, []net.Listener{socket}, nil) }()
	d := &testDaemon{t, h.dir, cancel, sync.OnceValue(func() error { return <-ended })}
	t.Cleanup(func() { cancel(); _ = d.wait() })
	return d
}

func (d *testDaemon) socket() string { return filepath.Join(d.home, wire.SocketName) }

func (d *testDaemon) dial() net.Conn {
	d.t.Helper()
	return limited(d.t, get(wire.DialSocket(d.t.Context(), d.socket()))(d.t))
}

func limited(t testing.TB, conn net.Conn) net.Conn {
	must(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
	t.Cleanup(func() { conn.Close() })
	return conn
}

// An answer is a response, or the last frame of a stream.
type answer struct {
	status int
	header http.Header
	body   string
	wire.Cause
}

func parse(status int, header http.Header, body []byte) answer {
	var failure wire.Failure
	_ = json.Unmarshal(body, &failure)
	return answer{status, header, string(body), failure.Error}
}

func (a answer) expect(t testing.TB, code fault.Code, text string) {
	t.Helper()
	if a.Code != code || !strings.Contains(a.body, text) {
		t.Errorf("got %d %.300s; want the code %q and %q", a.status, a.body, code, text)
	}
}

// send writes a request such as "GET /v1/status", with the default Host unless headers begin with another.
func send(t testing.TB, conn net.Conn, line, body string, headers ...string) (answer, *bufio.Reader) {
	t.Helper()
	if len(headers) == 0 || !strings.HasPrefix(headers[0], "Host:") {
		headers = append(headers, "Host: localhost")
	}
	go fmt.Fprintf(conn, "%s HTTP/1.1\r\n%s\r\nContent-Length: %d\r\n\r\n%s", line, strings.Join(headers, "\r\n"),
		len(body), body)
	reader := bufio.NewReader(conn)
	response, err := http.ReadResponse(reader, nil)
	must(t, err)
	defer response.Body.Close()
	return parse(response.StatusCode, response.Header, get(io.ReadAll(response.Body))(t)), reader
}

func (d *testDaemon) ask(line, body string, headers ...string) answer {
	d.t.Helper()
	a, _ := send(d.t, d.dial(), line, body, headers...)
	return a
}

func (d *testDaemon) status() (status wire.Status) {
	d.t.Helper()
	must(d.t, json.Unmarshal([]byte(d.ask("GET /v1/status", "").body), &status))
	return status
}

type testStream struct {
	*wire.Conn
	t    testing.TB
	conn net.Conn
}

func (d *testDaemon) upgrade(path string) *testStream {
	d.t.Helper()
	conn := d.dial()
	a, reader := send(d.t, conn, "POST "+path, "", "Connection: Upgrade", "Upgrade: "+wire.Protocol)
	if a.status != http.StatusSwitchingProtocols {
		d.t.Fatalf("%s was not upgraded: %d %s", path, a.status, a.body)
	}
	return &testStream{wire.NewConn(reader, conn, wire.MaxResult), d.t, conn}
}

func (d *testDaemon) stream(path, request string) *testStream {
	d.t.Helper()
	s := d.upgrade(path)
	s.put(wire.KindRequest, request)
	return s
}

func (s *testStream) put(kind wire.Kind, payload string) {
	s.t.Helper()
	must(s.t, s.Send(kind, []byte(payload)))
}

// next skips to a frame of that kind, or the last.
func (s *testStream) next(wanted wire.Kind) answer {
	s.t.Helper()
	for {
		kind, payload, err := s.Receive()
		must(s.t, err)
		if kind == wanted || kind == wire.KindResult || kind == wire.KindFailure {
			return parse(0, nil, payload)
		}
	}
}

func (s *testStream) last() answer {
	s.t.Helper()
	defer s.conn.Close()
	return s.next(wire.KindResult)
}

func await[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(waitTimeout):
		t.Fatalf("gave up waiting until %s", what)
	}
	return value
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		must(t, err)
		return value
	}
}
