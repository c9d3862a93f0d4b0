package client_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func TestErrorsAreThoseOfPackageSandbox(t *testing.T) {
	ctx, c := t.Context(), serve(t, daemon.Options{})
	m := get(sandbox.Open(sandbox.Options{Home: t.TempDir(), Bundle: "no-bundle"}))(t)
	defer m.Close()
	same := func(remote, embedded error) {
		t.Helper()
		if embedded == nil {
			t.Fatal("the embedded call did not fail")
		}
		refused(t, remote, sandbox.ErrorCode(embedded), embedded.Error())
	}
	for _, config := range []client.Config{
		{}, {CPUs: 999}, {Memory: 2}, {Env: []string{"A"}}, {Egress: "some"}, {TTL: -1e9},
		{Ports: []client.Port{{Guest: 70000}}},
		{Copy: []client.Copy{{}}}, {Copy: []client.Copy{{Dir: "missing"}}}, {Copy: []client.Copy{{Dir: "client.go"}}},
		{Copy: []client.Copy{{Tar: new(endless)}}},
	} {
		same(second(c.Create(ctx, "web", config)), second(m.Create(ctx, "web", config)))
	}
	for _, name := range []string{"ghost", "", ".", "..", "/", "a/../b", "a b?c#d%2F", "../../stop"} {
		same(c.Sandbox(name).Stop(ctx), second(m.Get(name)))
		same(second(c.Sandbox(name).Exec(ctx, client.Shell("true"))), second(m.Get(name)))
	}
	same(
		second(c.Restore(ctx, "ghost", "web", client.RestoreOptions{})),
		second(m.Restore(ctx, "ghost", "web", client.RestoreOptions{})),
	)
	same(c.RemoveSnapshot(ctx, "ghost"), m.RemoveSnapshot("ghost"))
	same(c.ExportSnapshot(ctx, "ghost", io.Discard), m.ExportSnapshot(ctx, "ghost", io.Discard))
	same(second(c.ImportSnapshot(ctx, new(endless), "zeros")), second(m.ImportSnapshot(ctx, new(endless), "zeros")))
	same(c.RemoveImage(ctx, "ghost"), m.RemoveImage("ghost"))
	for _, ref := range []string{"", "No Such Ref", "oci:missing"} {
		same(
			second(c.PullImage(ctx, ref, client.RegistryOptions{})),
			second(m.PullImage(ctx, ref, client.RegistryOptions{})),
		)
	}

	ghost, out := c.Sandbox("ghost"), filepath.Join(t.TempDir(), "out")
	same(second(ghost.CopyOut(ctx, "a", out)), second(m.Get("ghost")))
	same(second(ghost.Apply(ctx, t.TempDir(), client.ApplyOptions{})), second(m.Get("ghost")))
	same(ghost.WriteFile(ctx, "a", new(endless), 0), second(m.Get("ghost")))
}

func TestRequestsThatCannotBeSent(t *testing.T) {
	ctx, ghost := t.Context(), serve(t, daemon.Options{}).Sandbox("ghost")
	refused(t, second(ghost.Exec(ctx, client.Shell("rm caf\xe9"))), "invalid_argument", "UTF-8")
	refused(t, second(ghost.Exec(ctx, client.Shell(`echo \ufffd `+"\ufffd"))), "not_found", "ghost")
	refused(t, second(ghost.Exec(ctx, client.Shell(strings.Repeat("x", wire.MaxRequest)))), "resource_exhausted",
		"16MiB")
}

func TestLocalFailuresKeepTheirCause(t *testing.T) {
	c := serve(t, daemon.Options{})
	_, err := c.ImportSnapshot(t.Context(), broken{}, "snap")
	if refused(t, err, "internal", errBroken.Error()); !errors.Is(err, errBroken) {
		t.Errorf("%v does not wrap the reader's error", err)
	}

	ctx, cancel := context.WithCancel(t.Context())
	r, w := io.Pipe()
	defer w.Close()
	go func() { _, _ = w.Write([]byte("k")); cancel() }()
	_, err = c.ImportSnapshot(ctx, r, "snap")
	if refused(t, err, "canceled", ""); !errors.Is(err, context.Canceled) {
		t.Errorf("%v does not wrap the context's error", err)
	}
	refused(t, second(c.List(ctx)), "canceled", "")
}

func TestHostForms(t *testing.T) {
	home := t.TempDir()
	listen := get(
		serve(t, daemon.Options{Home: home, Listen: "127.0.0.1:0", Token: testToken}).Status(t.Context()),
	)(
		t,
	).Listen
	for _, host := range []string{
		listen, listen + "/", strings.TrimPrefix(listen, "http://"), "unix://" + filepath.Join(home, "daemon.sock"),
	} {
		c := get(client.New(client.Options{Host: host, Token: testToken + "\n"}))(t)
		get(c.List(t.Context()))(t)
		refused(t, c.ExportSnapshot(t.Context(), "ghost", io.Discard), "not_found", "ghost")
	}
	stranger := get(client.New(client.Options{Host: listen}))(t)
	refused(t, second(stranger.List(t.Context())), "unauthorized", "KOSA8_TOKEN")
	refused(t, stranger.ExportSnapshot(t.Context(), "ghost", io.Discard), "unauthorized", "KOSA8_TOKEN")

	absent := get(client.New(client.Options{Host: "unix://" + filepath.Join(home, "absent")}))(t)
	refused(t, second(absent.Status(t.Context())), "unavailable", "KOSA8_HOST")
	refused(t, second(client.New(client.Options{Host: "http://build.example:7070"})), "invalid_argument", "https")
	for _, host := range []string{
		"ssh://build.example", "https://", "https://user:hunter2@build.example", "https://build.example/v1",
		"unix://relative",
	} {
		_, err := client.New(client.Options{Host: host})
		if refused(t, err, "invalid_argument", "must have the form"); strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("%v shows the password", err)
		}
	}
}

func TestTLS(t *testing.T) {
	// This is only for its certificate, which names 127.0.0.1.
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	certificate, dir := donor.TLS.Certificates[0], t.TempDir()
	write := func(kind string, der []byte) string {
		path := filepath.Join(dir, kind)
		must(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	cert, key := write(
		"CERTIFICATE",
		certificate.Certificate[0],
	), write("PRIVATE KEY", get(x509.MarshalPKCS8PrivateKey(certificate.PrivateKey))(t))
	listen := get(
		serve(t,
			daemon.Options{Listen: "127.0.0.1:0", Token: testToken, TLSCert: cert, TLSKey: key}).Status(t.Context()),
	)(
		t,
	).Listen
	connect := func(host, token, ca string) *client.Client {
		return get(client.New(client.Options{Host: host, Token: token, CACert: ca}))(t)
	}

	ref := noisyImage(t)
	if stored := get(
		connect(listen, testToken, cert).PullImage(t.Context(), ref, client.RegistryOptions{}),
	)(
		t,
	); stored.Size < noiseSize {
		t.Errorf("stored %+v", stored)
	}
	refused(t, second(connect(listen, "wrong", cert).List(t.Context())), "unauthorized", "")
	refused(t, second(connect(listen, testToken, "").List(t.Context())), "unavailable", "KOSA8_CA_CERT")
	refused(t, second(connect(strings.Replace(listen, "https", "http", 1), testToken, "").List(t.Context())),
		"unavailable", "")
	refused(t, second(client.New(client.Options{Host: listen, CACert: key})), "invalid_argument", "no PEM certificate")
}

// A later daemon may add fields, frames and codes, and none of that may stop this client.
func TestLaterDaemon(t *testing.T) {
	later := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(wire.VersionHeader, "99.0.0")
		switch r.URL.Path {
		case "/v1/sandboxes":
			fmt.Fprint(w, `[{"name":"web","gpus":4}]`)
		case "/v1/sandboxes/web/exec", "/v1/sandboxes/crash/exec":
			conn, buffered, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
			frames := wire.NewConn(buffered, conn, wire.MaxRequest)
			_, _, _ = frames.Receive()
			_ = errors.Join(
				frames.Send('!', []byte("new")),
				frames.Send(wire.KindStarted, nil),
				frames.Send(wire.KindOutput, []byte("hi")),
			)
			if strings.Contains(r.URL.Path, "web") {
				_ = frames.Send(wire.KindResult, []byte(`{"exit_code":7,"joules":2}`))
			}
		case "/v1/prune":
			http.Error(w, `{"error":{"code":"over_budget","message":"no","hint":"pay"}}`, http.StatusPaymentRequired)
		default:
			http.Error(w, "<html>", http.StatusBadGateway)
		}
	}))
	defer later.Close()
	var notices []string
	ctx, c := t.Context(), get(
		client.New(client.Options{Host: later.URL, Notice: func(text string) { notices = append(notices, text) }}),
	)(
		t,
	)

	if list := get(c.List(ctx))(t); len(list) != 1 || list[0].Name != "web" {
		t.Errorf("listed %+v", list)
	}
	var out transcript
	if exit := get(
		c.Sandbox("web").Exec(ctx, client.Command{Stdout: &out}),
	)(
		t,
	); exit.Code != 7 ||
		out.String() != "hi" {
		t.Errorf("got %+v and %q", exit, &out)
	}
	refused(t, second(c.Sandbox("web").Exec(ctx, client.Command{Stdout: broken{}})), "internal", errBroken.Error())
	refused(t, second(c.Sandbox("crash").Exec(ctx, client.Command{})), "unavailable", "lost the connection")
	refused(t, second(c.Prune(ctx, client.PruneOptions{})), "over_budget", "no")
	refused(t, second(c.Images(ctx)), "unavailable", "not a kosa8 daemon")
	if len(notices) != 1 || !strings.Contains(notices[0], "99.0.0") ||
		!strings.Contains(notices[0], "kosa8 daemon stop") {
		t.Errorf("the notices are %q", notices)
	}
}
