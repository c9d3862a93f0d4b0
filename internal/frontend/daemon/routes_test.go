package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox"
	"github.com/kosa8-vmm/kosa8/vmm"
)

func named(route *wire.Route) string { return strings.Replace(route.Path, "{name}", "ghost", 1) }

func TestEveryRouteIsServedInItsModes(t *testing.T) {
	d := start(t, Options{})
	for _, route := range wire.Routes {
		t.Run(route.ID, func(t *testing.T) {
			const odd = `{"no_such_field":1}`
			line := route.Method + " " + named(route)
			if route.Mode&wire.Plain != 0 {
				d.ask(line, odd).expect(t, fault.Invalid, `unknown field \"no_such_field\"`)
			} else {
				d.ask(line, "").expect(t, fault.Invalid, "Upgrade: kosa8-stream")
			}
			if route.Mode&wire.Stream != 0 {
				d.stream(named(route), odd).last().expect(t, fault.Invalid, "kosa8 daemon stop")
			}
			if !strings.HasPrefix(route.Path, wire.Get.Path) {
				return
			}
			if route.Mode&wire.Stream != 0 {
				d.stream(named(route), "").last().expect(t, fault.NotFound, "ghost")
			} else if a := d.ask(line, ""); a.Code != fault.NotFound || a.status != http.StatusNotFound {
				t.Errorf("a missing sandbox got %d %s", a.status, a.body)
			}
		})
	}
}

func TestUnknownRouteSaysWhatToDo(t *testing.T) {
	d := start(t, Options{})
	for _, line := range []string{"GET /v2/sandboxes", "POST /v1/sandboxes/web/teleport", "PUT /v1/status", "GET /"} {
		a := d.ask(line, "")
		if a.expect(t, fault.Incompatible, "kosa8 daemon stop"); a.status != http.StatusNotFound ||
			a.header.Get(wire.VersionHeader) != version.String() {
			t.Errorf("%s got %d, %v", line, a.status, a.header)
		}
	}
	for _, line := range []string{
		"POST /v1/sandboxes/../stop", "POST /v1/sandboxes//stop", "GET /v1/sandboxes/", "OPTIONS *",
	} {
		d.ask(line, "").expect(t, fault.Invalid, "empty or dotted")
	}
}

func TestBadRequests(t *testing.T) {
	d := start(t, Options{})
	for body, want := range map[string]string{
		`{`:                       "unexpected EOF",
		`{} {}`:                   "more follows",
		`[]`:                      "it cannot be this array",
		`{"cpus":"two"}`:          "cpus cannot be this string",
		`{"cpus":-1}`:             "cpus is -1",
		`{"ttl_ms":-5}`:           "-5ms",
		`{"name":"a b"}`:          "not a valid sandbox name",
		`{"copy":[{}]}`:           "copy needs a stream",
		`{"copy":[{"Dir":"/x"}]}`: "unknown field",
		`{"copy":[` + strings.Repeat("{},", wire.MaxCopies) + `{}]}`: "at most 64",
	} {
		a := d.ask("POST /v1/sandboxes", body)
		if a.expect(t, fault.Invalid, want); a.status != http.StatusBadRequest {
			t.Errorf("%s got the status %d", body, a.status)
		}
	}
	d.ask("POST /v1/sandboxes", "{}", "Upgrade: "+wire.Protocol).expect(t, fault.Invalid, "first frame")
}

func TestCreateReportsWhyNoGuestCanRun(t *testing.T) {
	d := start(t, Options{})
	if cause := vmm.Check(); cause == nil {
		d.ask("GET /v1/check", "").expect(t, "", "{}")
		d.ask("POST /v1/sandboxes", "").expect(t, fault.Unavailable, "no-bundle")
	} else if check, create := d.ask("GET /v1/check", ""), d.ask(
		"POST /v1/sandboxes", "",
	); check.Cause != wire.Fail(cause).Error || create.Cause != check.Cause {
		t.Errorf("check gave %s and create %s; want %v", check.body, create.body, cause)
	}
}

func TestNoRequestOpensAHostPath(t *testing.T) {
	d := start(t, Options{})
	ref := string(get(json.Marshal(testimage.Build(t, "", image.Config{}, []testimage.File{})))(t))
	for path, key := range map[string]string{
		"/v1/sandboxes": "image", "/v1/images/pull": "ref", "/v1/snapshots/s/pull": "ref",
		"/v1/snapshots/s/push": "ref",
	} {
		d.ask("POST "+path, fmt.Sprintf(`{%q:%s}`, key, ref)).expect(t, fault.Invalid, "does not open")
	}
	s := d.stream(wire.ImportImage.Path, `{"ref":`+ref+`}`)
	s.put(wire.KindEnd, "")
	s.last().expect(t, fault.Corrupt, "ended early")
	d.ask("GET /v1/images", "").expect(t, "", "[]")
}

func TestAStopWaitsUntilAStreamIsLogged(t *testing.T) {
	log := make(chan struct{})
	stall := &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == "route" {
			log <- struct{}{}
			<-log
		}
		return a
	}}
	d := startServer(t, func(s *server) { s.log = slog.New(slog.NewTextHandler(io.Discard, stall)) })
	s := d.stream(wire.ImportImage.Path, "{")
	s.last()
	s.conn.Close()
	<-log
	defer close(log)
	d.cancel()
	ended := make(chan error, 1)
	go func() { ended <- d.wait() }()
	select {
	case err := <-ended:
		t.Errorf("the daemon ended (%v) with a line still to write", err)
	case <-time.After(shutdownGrace / 10):
	}
}

func TestMetrics(t *testing.T) {
	d := startServer(t, func(s *server) {
		s.metrics.observe(
			sandbox.Timing{
				Op:     "fork",
				Total:  3 * time.Millisecond,
				Phases: []sandbox.Phase{{Name: "hold", Duration: time.Second}},
			},
		)
		s.metrics.observe(sandbox.Timing{Op: "fork", Err: errors.New("broken")})
	})
	d.ask("GET /v1/sandboxes/ghost", "")
	a := d.ask("GET /metrics", "")
	for _, line := range []string{
		`kosa8_operation_duration_seconds_bucket{op="fork",le="0.002"} 0`,
		`kosa8_operation_duration_seconds_bucket{op="fork",le="0.004"} 1`,
		`kosa8_operation_duration_seconds_count{op="fork"} 1`,
		`kosa8_operation_phase_duration_seconds_sum{op="fork",phase="hold"} 1`,
		`kosa8_operation_failures_total{code="internal",op="fork"} 1`,
		`kosa8_requests_total{code="not_found",route="getSandbox"} 1`,
		`kosa8_sandboxes{state="running"} 0`,
	} {
		a.expect(t, "", "\n"+line+"\n")
	}
}
