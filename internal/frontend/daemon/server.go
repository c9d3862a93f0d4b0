package daemon

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path"
	"runtime"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/tasks"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

const (
	requestTimeout = 30 * time.Second
	idleTimeout    = 2 * time.Minute
	maxHeaderBytes = 16 << 10
)

var (
	errStopping = fault.New(fault.Unavailable, "the daemon is stopping")
	errStopped  = fault.New(fault.Unavailable,
		"the daemon was stopped; a command that was running goes on when the next one resumes its sandbox")
)

// A server answers requests for one Manager.
type server struct {
	manager *sandbox.Manager
	log     *slog.Logger
	mux     *http.ServeMux
	metrics *metrics
	streams tasks.Group // which net/http forgets once they are upgraded

	// These are set before the first request.
	status  wire.Status
	owner   int
	token   string
	timeout time.Duration // for a request's header, and again for its JSON

	stopping  context.Context // ends when a stop begins
	beginStop context.CancelCauseFunc
	open      context.Context // ends when the sandboxes have been saved
	endCalls  context.CancelCauseFunc
	stopped   chan struct{} // closed by run once the home is free
	saveErr   error         // set before that
}

func newServer(options sandbox.Options) (_ *server, err error) {
	s := &server{
		log: options.Logger, mux: http.NewServeMux(), metrics: newMetrics(), stopped: make(chan struct{}),
		owner: os.Geteuid(), timeout: requestTimeout,
		status: wire.Status{
			Running: true, PID: os.Getpid(), Version: version.String(), API: wire.API, Arch: runtime.GOARCH,
			Home: options.Home, Started: time.Now(), Lab: os.Getenv("KOSA8_LAB") == "1",
		},
	}
	options.Observer = s.metrics.observe
	if s.manager, err = sandbox.Open(options); err != nil {
		return nil, err
	}
	s.stopping, s.beginStop = context.WithCancelCause(context.Background())
	s.open, s.endCalls = context.WithCancelCause(context.Background())
	s.mux.Handle("GET "+wire.MetricsPath, s.metrics.handler(s.manager))
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { s.refuse(w, r, errNoRoute(r)) })
	s.daemonRoutes()
	s.sandboxRoutes()
	s.fileRoutes()
	s.changeRoutes()
	s.storeRoutes()
	s.jobRoutes()
	s.delegateRoutes()
	s.secretRoutes()
	return s, nil
}

// close saves the sandboxes before it ends attached commands' calls, which would kill the commands.
func (s *server) close() error {
	s.beginStop(errStopping)
	defer s.endCalls(errStopped)
	return s.manager.Close()
}

func errNoRoute(r *http.Request) error {
	return fault.New(fault.Incompatible, "this daemon (kosa8 %s, API version %d) has no route %.20s %.200s; "+
		"if the client is newer, install its release and run `kosa8 daemon stop`, "+
		"which saves the sandboxes for the next daemon", version.String(), wire.API, r.Method, r.URL.EscapedPath())
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// This also bounds net/http's reading of a body that is never used.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(s.timeout))
	if err := s.admit(r); err != nil {
		s.refuse(w, r, err)
		return
	}
	w.Header().Set(wire.VersionHeader, version.String())
	// The mux would answer with a redirect, which could turn a call on one thing into a call on another.
	if given := r.URL.EscapedPath(); given != path.Clean("/"+given) {
		s.refuse(w, r, fault.New(fault.Invalid, "the path %.200q has an empty or dotted part", given))
		return
	}
	s.mux.ServeHTTP(w, r)
}

// refuse answers a request that reached no route. Nothing from the request is logged, since a token may be anywhere.
func (s *server) refuse(w http.ResponseWriter, r *http.Request, err error) {
	code := fault.CodeOf(err)
	s.log.Warn("refused a request", "code", code, "from", r.RemoteAddr)
	w.Header().Set("Connection", "close")
	status := httpStatus(code)
	switch code {
	case fault.Incompatible:
		status = http.StatusNotFound
	case fault.Unauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	s.respond(w, status, wire.Fail(err))
}

var httpStatuses = map[fault.Code]int{
	fault.Invalid:      http.StatusBadRequest,
	fault.Unauthorized: http.StatusUnauthorized,
	fault.Forbidden:    http.StatusForbidden,
	fault.NotFound:     http.StatusNotFound,
	fault.Exists:       http.StatusConflict,
	fault.WrongState:   http.StatusConflict,
	fault.Conflict:     http.StatusConflict,
	fault.Corrupt:      http.StatusUnprocessableEntity,
	fault.Incompatible: http.StatusUnprocessableEntity,
	fault.Canceled:     499, // what proxies log for a request that its client gave up
	fault.GuestFailed:  http.StatusBadGateway,
	fault.Unavailable:  http.StatusServiceUnavailable,
	fault.Timeout:      http.StatusGatewayTimeout,
	fault.Exhausted:    http.StatusInsufficientStorage,
}

func httpStatus(code fault.Code) int {
	return cmp.Or(httpStatuses[code], http.StatusInternalServerError)
}

func (s *server) respond(w http.ResponseWriter, status int, value any) {
	body, err := json.Marshal(value)
	if err != nil {
		s.respond(w, http.StatusInternalServerError, wire.Fail(err))
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", fmt.Sprint(len(body)+1))
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n'))
}

// A call is one request that has reached its route.
type call struct {
	ctx    context.Context
	name   string           // from the path
	box    *sandbox.Sandbox // that has the name, for a route under wire.SandboxPath
	stream *stream          // nil for a plain call
}

// handle serves a route in each of its modes.
func handle[Request, Result any](s *server, route wire.Call[Request, Result], do func(*call, Request) (Result, error)) {
	run := func(c *call, body []byte) (result any, err error) {
		var request Request
		if err := decode(body, &request); err != nil {
			return nil, err
		}
		if s.stopping.Err() != nil && route.Route != wire.StopDaemon.Route && route.Route != wire.GetStatus.Route {
			return nil, errStopping
		}
		if strings.HasPrefix(route.Path, wire.SandboxPath) {
			c.box, err = s.manager.Get(c.name)
		}
		if err == nil {
			result, err = do(c, request)
		}
		if err != nil && c.ctx.Err() != nil {
			// Whatever failed, it did so because its input or output was cut off.
			err = context.Cause(c.ctx)
		}
		return result, err
	}
	s.mux.HandleFunc(route.Method+" "+route.Path, func(w http.ResponseWriter, r *http.Request) {
		start, serve := time.Now(), s.servePlain
		if route.Mode&wire.Stream != 0 && strings.EqualFold(r.Header.Get("Upgrade"), wire.Protocol) {
			defer s.streams.Add()() // until it is logged, which would open a closed log again
			serve = s.serveStream
		}
		s.record(route.Route, r, start, serve(w, r, route.Route, run))
	})
}

// A runner decodes a route's request, and carries it out.
type runner func(c *call, body []byte) (result any, err error)

func (s *server) servePlain(w http.ResponseWriter, r *http.Request, route *wire.Route, run runner) error {
	var result any
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, wire.MaxRequest))
	switch _, tooLarge := errors.AsType[*http.MaxBytesError](err); {
	case tooLarge:
		err = wire.TooLarge(wire.MaxRequest)
		s.respond(w, http.StatusRequestEntityTooLarge, wire.Fail(err))
		return err
	case err != nil:
		err = fault.New(fault.Invalid, "cannot read the request: %w", err)
	case route.Mode&wire.Plain == 0:
		err = errNeedsStream("this route")
	default:
		_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
		ctx, stop := sendPhases(r.Context(), r, func(name string) {
			w.Header().Set(wire.PhaseHeader, name)
			w.WriteHeader(http.StatusProcessing)
			w.Header().Del(wire.PhaseHeader)
		})
		result, err = run(&call{ctx: ctx, name: r.PathValue("name")}, body)
		stop()
	}
	if err != nil {
		s.respond(w, httpStatus(fault.CodeOf(err)), wire.Fail(err))
	} else {
		s.respond(w, http.StatusOK, result)
	}
	return err
}

// sendPhases listens only for a client that asks, since others may take an interim response for the last.
func sendPhases(ctx context.Context, r *http.Request, send func(string)) (_ context.Context, stop func()) {
	if r.Header.Get(wire.PhaseHeader) == "" {
		return ctx, func() {}
	}
	return phase.Listen(ctx, send)
}

func errNeedsStream(what string) error {
	return fault.New(fault.Invalid, "%s needs a stream: send the header Upgrade: %s", what, wire.Protocol)
}

// decode refuses unknown fields: one that a newer client sent may be a restriction, which must not be dropped.
func decode(body []byte, value any) error {
	if len(bytes.TrimSpace(body)) == 0 {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(value)
	if err == nil && len(bytes.TrimSpace(body[decoder.InputOffset():])) > 0 {
		err = errors.New("more follows the JSON value")
	}
	if err == nil {
		return nil
	}
	problem := strings.TrimPrefix(err.Error(), "json: ")
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		field := cmp.Or(wrong.Field[strings.LastIndex(wrong.Field, ".")+1:], "it")
		problem = fmt.Sprintf("%s cannot be this %s", field, wrong.Value)
	}
	if strings.HasPrefix(problem, "unknown field") {
		return fault.New(fault.Invalid, "the request has an %.200s; if the client is newer than this daemon "+
			"(kosa8 %s), install its release and run `kosa8 daemon stop`", problem, version.String())
	}
	return fault.New(fault.Invalid, "the request is not valid: %.200s", problem)
}

// record logs a call. Requests hold secrets, and errors quote requests, so only the daemon's own faults are spelt out.
func (s *server) record(route *wire.Route, r *http.Request, start time.Time, err error) {
	code, level := fault.CodeOf(err), slog.LevelInfo
	attributes := []any{"route", route.ID, "code", cmp.Or(code, "ok"), "duration_ms", wire.ToMillis(time.Since(start))}
	if name := r.PathValue("name"); name != "" {
		attributes = append(attributes, "name", fmt.Sprintf("%.100s", name))
	}
	if code == fault.Internal {
		level, attributes = slog.LevelError, append(attributes, "error", err)
	} else if route.Method == http.MethodGet {
		level = slog.LevelDebug
	}
	s.log.Log(r.Context(), level, "request", attributes...)
	s.metrics.requests.WithLabelValues(route.ID, string(cmp.Or(code, "ok"))).Inc()
}
