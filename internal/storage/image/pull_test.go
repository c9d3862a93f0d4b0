package image_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// mock is a registry with one image, behind a front that a test controls.
type mock struct {
	ref, host, layerPath string
	inner                http.Handler
	front                atomic.Pointer[http.HandlerFunc]
}

func newMock(t *testing.T) *mock {
	m := &mock{inner: registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	m.serve(m.inner.ServeHTTP)
	server := httptest.NewServer(
		http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*m.front.Load())(w, r) }),
	)
	t.Cleanup(server.Close)
	m.host = server.Listener.Addr().String()
	m.ref = m.host + "/app"
	m.push(t, "first")
	return m
}

func (m *mock) serve(front http.HandlerFunc) { m.front.Store(&front) }

func (m *mock) push(t *testing.T, body string) {
	img := testimage.Load(t, build(t, layer{file("base", "")}, layer{file("a", body)}))
	check(remote.Write(must(name.ParseReference(m.ref)), img))
	m.layerPath = "/v2/app/blobs/" + must(img.Manifest()).Layers[1].Digest.String()
}

func TestKnownRefNeedsNoNetworkAndPullFollowsTheTag(t *testing.T) {
	m, s := newMock(t), newStore(t)
	var stages []string
	first := must(s.Get(t.Context(), m.ref, image.Options{Login: &image.Login{}, Progress: func(p image.Progress) {
		if p.Done == p.Total && path.Base(m.layerPath) == p.ID {
			stages = append(stages, p.Stage)
		}
	}}))
	if !slices.Equal(stages, []string{image.Downloading, image.Converting, image.Done}) {
		t.Errorf("the layer finished the stages %v", stages)
	}
	m.push(t, "second")
	m.serve(func(http.ResponseWriter, *http.Request) { t.Error("the registry was asked") })
	if got := must(s.Get(t.Context(), m.ref+":latest", anonymous)); got.Digest != first.Digest {
		t.Error("Get gave another image")
	}
	m.serve(m.inner.ServeHTTP)
	second := must(s.Pull(t.Context(), m.ref, anonymous))
	if second.Digest == first.Digest || must(s.Lookup(m.ref)).Digest != second.Digest ||
		len(must(s.Lookup(first.Digest)).Refs) > 0 {
		t.Errorf("the name did not move: %+v", must(s.List()))
	}
	_, err := s.Pull(t.Context(), m.ref+":none", anonymous)
	wantError(t, err, fault.NotFound, "check the name and tag")
}

func TestConcurrentPullsDownloadOnce(t *testing.T) {
	const pulls = 8
	m, s := newMock(t), newStore(t)
	var downloads atomic.Int32
	var asked, finished sync.WaitGroup
	asked.Add(pulls)
	m.serve(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/manifests/") {
			asked.Done()
			asked.Wait()
		}
		if r.URL.Path == m.layerPath {
			downloads.Add(1)
		}
		m.inner.ServeHTTP(w, r)
	})
	for range pulls {
		finished.Go(func() { must(s.Pull(t.Context(), m.ref, anonymous)) })
	}
	if finished.Wait(); downloads.Load() != 1 {
		t.Errorf("the layer was downloaded %d times", downloads.Load())
	}
}

func TestBrokenDownloads(t *testing.T) {
	for what, c := range map[string]struct {
		spoil func(http.ResponseWriter, []byte)
		code  fault.Code
		text  string
	}{
		"busy": {
			func(w http.ResponseWriter, _ []byte) { w.WriteHeader(http.StatusServiceUnavailable) }, fault.Unavailable,
			"503",
		},
		"cut": {func(w http.ResponseWriter, body []byte) {
			w.Header().Set("Content-Length", fmt.Sprint(len(body)))
			must(w.Write(body[:20]))
		}, fault.Unavailable, "broke off"},
		"changed": {
			func(w http.ResponseWriter, body []byte) { must(w.Write(append(body[1:], 0))) }, fault.Corrupt, "digest",
		},
		"too long": {
			func(w http.ResponseWriter, body []byte) { must(w.Write(bytes.Repeat(body, 9))) }, fault.Corrupt, "digest",
		},
	} {
		t.Run(what, func(t *testing.T) {
			m, s := newMock(t), newStore(t)
			var failures atomic.Int32
			m.serve(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path != m.layerPath || failures.Add(-1) < 0 {
					m.inner.ServeHTTP(w, r)
					return
				}
				whole := httptest.NewRecorder()
				m.inner.ServeHTTP(whole, r)
				c.spoil(w, whole.Body.Bytes())
			})
			failures.Store(100)
			_, err := s.Get(t.Context(), m.ref, anonymous)
			wantError(t, err, c.code, c.text)
			s.wantEmpty(t)
			failures.Store(3)
			must(s.Get(t.Context(), m.ref, anonymous))
		})
	}
}

func TestUntrustedCertificateIsNamed(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	_, err := newStore(t).Get(t.Context(), server.Listener.Addr().String()+"/app", anonymous)
	wantError(t, err, fault.Unavailable, "certificate")
}

func TestPlatformIndex(t *testing.T) {
	m := newMock(t)
	publish := func(platforms ...string) {
		var index v1.ImageIndex = empty.Index
		for _, p := range platforms {
			img := testimage.Load(t, build(t, layer{file("platform", p)}))
			index = mutate.AppendManifests(index,
				mutate.IndexAddendum{Add: img, Descriptor: v1.Descriptor{Platform: must(v1.ParsePlatform(p))}})
		}
		check(remote.WriteIndex(must(name.ParseReference(m.ref)), index))
	}
	ours := "linux/" + runtime.GOARCH
	publish("unknown/unknown", "windows/"+runtime.GOARCH, "linux/s390x", ours+"/v9", ours)
	if got := image.ReadEROFS(t, testimage.Convert(t, m.ref))["/platform"].Contents; got != ours {
		t.Errorf("chose %s", got)
	}
	publish("linux/s390x", "unknown/unknown", "linux/riscv64")
	_, err := newStore(t).Get(t.Context(), m.ref, anonymous)
	wantError(t, err, fault.Incompatible, `"linux/s390x, linux/riscv64"`)
}

func TestLogins(t *testing.T) {
	encode := func(password string) string { return base64.StdEncoding.EncodeToString([]byte("user:" + password)) }
	for _, scheme := range []string{"Basic", "Bearer"} {
		m := newMock(t)
		// Like a careless server, this one repeats a login that it refuses.
		m.serve(func(w http.ResponseWriter, r *http.Request) {
			_, password, _ := r.BasicAuth()
			switch {
			case r.URL.Path == "/token" && password == "s3cret":
				fmt.Fprint(w, `{"token":"granted"}`)
			case r.Header.Get("Authorization") == "Bearer granted", scheme == "Basic" && password == "s3cret":
				m.inner.ServeHTTP(w, r)
			default:
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`%s realm="http://%s/token"`, scheme, m.host))
				http.Error(w, password+" "+r.Header.Get("Authorization"), http.StatusUnauthorized)
			}
		})
		home := t.TempDir()
		t.Setenv("DOCKER_CONFIG", home)
		t.Setenv("PATH", home+":"+os.Getenv("PATH"))
		check(
			os.WriteFile(
				filepath.Join(home, "docker-credential-good"),
				[]byte("#!/bin/sh\necho '{\"Username\":\"user\",\"Secret\":\"s3cret\"}'\n"),
				0o700,
			),
		)
		check(
			os.WriteFile(
				filepath.Join(home, "docker-credential-bad"),
				[]byte("#!/bin/sh\necho s3cret; exit 1\n"),
				0o700,
			),
		)
		for _, c := range []struct {
			config  string
			login   *image.Login
			refusal string
		}{
			{`{"auths":{"HOST":{"auth":"` + encode("s3cret") + `"}}}`, nil, ""},
			{`{"credHelpers":{"HOST":"good"}}`, nil, ""},
			{`{"credsStore":"good"}`, nil, ""},
			{`{"credsStore":"bad"}`, &image.Login{Username: "user", Password: "s3cret"}, ""},
			{`{}`, nil, "wants a login"},
			{`{"auths":{"HOST":{"auth":"` + encode("s3cret-old") + `"}}}`, nil, "refused the login"},
			{`{"credsStore":"bad"}`, nil, "helper failed"},
			{`{"credsStore":"absent"}`, nil, "not on PATH"},
			{`{"auths":s3cret`, nil, "damaged"},
		} {
			check(
				os.WriteFile(
					filepath.Join(home, "config.json"),
					[]byte(strings.ReplaceAll(c.config, "HOST", m.host)),
					0o600,
				),
			)
			s := newStore(t)
			_, err := s.Get(t.Context(), m.ref, image.Options{Login: c.login})
			told := fmt.Sprint(err)
			if c.refusal != "" {
				wantError(t, err, fault.Unauthorized, c.refusal)
				s.wantEmpty(t)
			} else if err != nil {
				t.Errorf("%s with %s: %v", scheme, c.config, err)
			} else {
				told = string(must(os.ReadFile(filepath.Join(s.dir, "index.json"))))
			}
			if strings.Contains(told, "s3cret") || strings.Contains(told, encode("s3cret")[:12]) {
				t.Errorf("the login is in %q", told)
			}
		}
	}
}

func TestLoginIsNotPrinted(t *testing.T) {
	var out bytes.Buffer
	login := &image.Login{Password: "s3cret"}
	fmt.Fprintf(&out, "%v %+v %#v", login, *login, image.Options{Login: login})
	slog.New(slog.NewJSONHandler(&out, nil)).Info("pull", "login", login)
	_, err := newStore(t).Get(t.Context(), "user:s3cret@localhost/app", anonymous)
	wantError(t, err, fault.Invalid, "not an image reference")
	if fmt.Fprint(&out, err); strings.Contains(out.String(), "s3cret") {
		t.Errorf("printed %s", &out)
	}
}

func TestCertificatesComeFromCertsD(t *testing.T) {
	m, config := newMock(t), t.TempDir()
	server := httptest.NewUnstartedServer(m.inner)
	server.Config.ErrorLog, server.TLS = log.New(io.Discard, "", 0), &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()
	host, pair := server.Listener.Addr().String(), server.TLS.Certificates[0]
	t.Setenv("DOCKER_CONFIG", config)
	add := func(name, kind string, data []byte) error {
		dir := filepath.Join(config, "certs.d", host)
		check(os.MkdirAll(dir, 0o700))
		check(os.WriteFile(filepath.Join(dir, name), pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}), 0o600))
		_, err := newStore(t).Get(t.Context(), host+"/app", image.Options{})
		return err
	}
	wantError(t, add("ca.crt", "CERTIFICATE", []byte("damaged")), fault.Invalid, "certs.d")
	wantError(t, add("ca.crt", "CERTIFICATE", pair.Certificate[0]), fault.Unavailable, host)
	wantError(t, add("me.cert", "CERTIFICATE", pair.Certificate[0]), fault.Unauthorized, "me.key")
	check(add("me.key", "PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))))
}

func TestARegistrysOwnCodesAreShown(t *testing.T) {
	for _, c := range []struct {
		status           int
		code, wait, want string
		fault            fault.Code
	}{
		{http.StatusNotFound, "MANIFEST_UNKNOWN", "", "(it says MANIFEST_UNKNOWN)", fault.NotFound},
		{http.StatusForbidden, "TOOMANYREQUESTS", "", "limiting requests", fault.Unavailable},
		{http.StatusTooManyRequests, "TOOMANYREQUESTS", "3600", "wait 1h0m0s", fault.Unavailable},
		{http.StatusBadRequest, `\u001b[2J`, "", "Bad Request", fault.Unavailable},
	} {
		m := newMock(t)
		m.serve(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/v2/" {
				w.Header().Set("Retry-After", c.wait)
				w.WriteHeader(c.status)
				fmt.Fprintf(w, `{"errors": [{"code": "%s", "message": "\u001b[2J"}]}`, c.code)
			}
		})
		_, err := newStore(t).Get(t.Context(), m.ref, anonymous)
		if wantError(t, err, c.fault, c.want); strings.Contains(err.Error(), "[2J") {
			t.Errorf("got %q", err)
		}
	}
}

func TestStopSignalChangesNoDigest(t *testing.T) {
	s, digests := newStore(t), map[string]bool{}
	for _, signal := range []string{"", "SIGQUIT", ""} {
		dir := t.TempDir()
		check(testimage.WriteLayout(dir, v1.Config{StopSignal: signal}, nil))
		got := must(s.Get(t.Context(), "oci:"+dir, anonymous))
		if digests[got.Digest] = true; len(digests) > 1 || must(s.Lookup(got.Digest)).StopSignal != signal {
			t.Errorf("with %q: %+v, among %v", signal, got, digests)
		}
	}
}
