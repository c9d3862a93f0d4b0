package daemon

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// FuzzRequests sends any name, JSON and frames to any route. Each must get one well-formed answer that does not
// blame the daemon.
func FuzzRequests(f *testing.F) {
	home := f.TempDir()
	s := get(
		newServer(
			sandbox.Options{
				Home:   home,
				Bundle: filepath.Join(home, "no-bundle"),
				Logger: slog.New(slog.DiscardHandler),
			},
		),
	)(
		f,
	)
	f.Cleanup(func() { must(f, s.close()) })
	// These would reach a registry of the fuzzer's choosing, or stop the server.
	routes := slices.DeleteFunc(slices.Clone(wire.Routes), func(r *wire.Route) bool {
		return r == wire.PullImage.Route || r == wire.PullSnapshot.Route || r == wire.PushSnapshot.Route ||
			r == wire.StopDaemon.Route
	})
	seeds := map[*wire.Route]string{
		wire.Create.Route: `{"name":"web","cpus":1,"env":["A=b"],"egress_allow":["*.example:443"],` +
			`"ports":[{"guest":80}],"ttl_ms":1,"copy":[{}]}`,
		wire.Exec.Route: `{"args":["sh"],"terminal":{"rows":1,"cols":2},"timeout_ms":1e3,"stdin":true}`,
		wire.Explore.Route: `{"candidates":[{"command":"true","files":[{"path":"a",` +
			`"data":"YQ=="}]},{"callback":true}],"logs":true}`,
		wire.RemoveImage.Route: `{"ref":"sha256:0123456789abcdef"}`,
		wire.Restore.Route:     `{"name":"copy","host_ports":[80]}`,
	}
	for i, route := range routes {
		f.Add(uint8(i), "web", []byte(seeds[route]), []byte(nil))
		f.Add(uint8(i), "../x", []byte(seeds[route]),
			[]byte("I\x00\x00\x00\x03{}\nZ\x00\x00\x00\x00Y\x00\x00\x00\x08{\"id\":1}"))
	}
	f.Fuzz(func(t *testing.T, index uint8, name string, body, frames []byte) {
		route := routes[int(index)%len(routes)]
		streamed := len(frames) > 0 && route.Mode&wire.Stream != 0
		w := &hijackable{ResponseRecorder: httptest.NewRecorder()}
		content := body
		if streamed {
			content = nil
			var first bytes.Buffer
			must(t, wire.NewConn(nil, &first, 0).Send(wire.KindRequest, body))
			w.in = io.MultiReader(&first, bytes.NewReader(frames))
		}
		// The prefix keeps a name from turning the path into one of the routes that are left out.
		target := strings.Replace(route.Path, "{name}", url.PathEscape("n"+name), 1)
		r := httptest.NewRequestWithContext(
			context.WithValue(t.Context(), peerKey{}, os.Geteuid()),
			route.Method,
			target,
			bytes.NewReader(content),
		)
		if streamed {
			r.Header.Set("Upgrade", wire.Protocol)
		}
		s.ServeHTTP(w, r)

		last, failed := w.Body.Bytes(), w.Code != http.StatusOK
		if _, rest, upgraded := bytes.Cut(w.out.Bytes(), []byte("\r\n\r\n")); upgraded {
			var kind wire.Kind
			conn := wire.NewConn(bytes.NewReader(rest), nil, wire.MaxResult)
			for kind != wire.KindResult && kind != wire.KindFailure {
				var err error
				kind, last, err = conn.Receive()
				must(t, err)
			}
			failed = kind == wire.KindFailure
		}
		if a := parse(0, nil, last); !json.Valid(last) || failed != (a.Code != "") || a.Code == fault.Internal {
			t.Errorf("%s got %s", route.ID, last)
		}
		_ = (&callbacks{}).deliver(control{wire.KindReply, body})
	})
}

// A hijackable is a response whose connection is a reader and a buffer.
type hijackable struct {
	*httptest.ResponseRecorder
	in  io.Reader
	out bytes.Buffer
}

func (h *hijackable) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return fakeConn{h: h}, bufio.NewReadWriter(bufio.NewReader(h.in), nil), nil
}

type fakeConn struct {
	net.Conn
	h *hijackable
}

func (c fakeConn) Read(p []byte) (int, error)     { return c.h.in.Read(p) }
func (c fakeConn) Write(p []byte) (int, error)    { return c.h.out.Write(p) }
func (fakeConn) Close() error                     { return nil }
func (fakeConn) SetReadDeadline(time.Time) error  { return nil }
func (fakeConn) SetWriteDeadline(time.Time) error { return nil }
