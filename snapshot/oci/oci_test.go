package oci

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

var (
	anonymous = Options{Login: &image.Login{}}
	key       = snapshot.Key{Namespace: snapshot.Snapshots, Name: "warm"}
	ram       = func() []byte {
		data := make([]byte, 1<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		return data
	}()
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantCode(t *testing.T, err error, code fault.Code) {
	t.Helper()
	if fault.CodeOf(err) != code {
		t.Fatalf("got %q (%v), want %q", fault.CodeOf(err), err, code)
	}
}

// serve starts a registry on loopback. If intercept returns true, it has answered the request.
func serve(t *testing.T, intercept func(w http.ResponseWriter, r *http.Request, next http.Handler) bool) (host string) {
	next := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept == nil || !intercept(w, r, next) {
			next.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

type dense struct{ *bytes.Reader }

func (d dense) Extents() ([]cow.Extent, error) { return []cow.Extent{{Length: d.Size()}}, nil }

func newStore(t *testing.T) *snapshot.Store {
	store, err := snapshot.Open(t.TempDir())
	must(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

func exporter(t *testing.T) func(io.Writer) error {
	store := newStore(t)
	_, err := store.Save(t.Context(), key,
		snapshot.Contents{Streams: map[string]cow.Sparse{"ram": dense{bytes.NewReader(ram)}}})
	must(t, err)
	n, err := store.Get(key)
	must(t, err)
	t.Cleanup(func() { n.Close() })
	return func(w io.Writer) error { return n.Export(t.Context(), w) }
}

// pull checks that a new store ends up with all of the snapshot or none.
func pull(t *testing.T, ref string, opts Options) error {
	t.Helper()
	r, err := Pull(t.Context(), ref, opts)
	if err != nil {
		return err
	}
	defer r.Close()
	store := newStore(t)
	if _, err := store.Import(t.Context(), key, r, snapshot.ImportOptions{}); err != nil {
		if list := store.List(key.Namespace); len(list) > 0 {
			t.Errorf("a failed pull left %v", list)
		}
		return err
	}
	n, err := store.Get(key)
	must(t, err)
	defer n.Close()
	stream, err := n.Stream("ram")
	must(t, err)
	got, err := io.ReadAll(io.NewSectionReader(stream, 0, stream.Size()))
	must(t, err)
	if !bytes.Equal(got, ram) {
		t.Fatal("pulled the wrong bytes")
	}
	return nil
}

func roundTrip(t *testing.T, repository string) {
	var done []int64
	var total int64
	opts := Options{
		Login:    &image.Login{},
		TempDir:  t.TempDir(),
		Progress: func(d, all int64) { done, total = append(done, d), all },
	}
	wantProgress := func() {
		t.Helper()
		if len(done) < 2 || !slices.IsSorted(done) || done[len(done)-1] != total || total < int64(len(ram)) {
			t.Errorf("progress was %v of %d", done, total)
		}
		done = nil
	}
	digest, err := push(t.Context(), repository+":v1", exporter(t), opts, 300_000)
	must(t, err)
	wantProgress()
	for _, suffix := range []string{":v1", "@" + digest} {
		must(t, pull(t, repository+suffix, opts))
		wantProgress()
	}
	if left, _ := os.ReadDir(opts.TempDir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
	wantCode(t, pull(t, repository+":v2", opts), fault.NotFound)
}

func TestRoundTrip(t *testing.T) { roundTrip(t, serve(t, nil)+"/team/warm") }

func TestLogins(t *testing.T) {
	host := serve(t, func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		user, password, _ := r.BasicAuth()
		if user == "user" && password == "right-secret" {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		http.Error(w, "not "+password, http.StatusUnauthorized)
		return true
	})
	ref := host + "/warm"
	for _, login := range []*image.Login{{}, {Username: "user", Password: "wrong-secret"}} {
		_, pushErr := Push(t.Context(), ref, func(io.Writer) error { return errors.New("exported too early") },
			Options{Login: login})
		for _, err := range []error{pushErr, pull(t, ref, Options{Login: login})} {
			if wantCode(t, err, fault.Unauthorized); strings.Contains(err.Error(), "secret") {
				t.Errorf("the password is in %q", err)
			}
		}
	}
	_, err := Push(t.Context(), ref, exporter(t),
		Options{Login: &image.Login{Username: "user", Password: "right-secret"}})
	must(t, err)

	dir := t.TempDir()
	t.Setenv("HOME", dir)
	t.Setenv("DOCKER_CONFIG", dir)
	config := fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, host,
		base64.StdEncoding.EncodeToString([]byte("user:right-secret")))
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	must(t, pull(t, ref, Options{}))
}

func TestBadAnswersAreNamed(t *testing.T) {
	replace := func(from, to string) func([]byte) []byte {
		return func(b []byte) []byte { return bytes.ReplaceAll(b, []byte(from), []byte(to)) }
	}
	for name, c := range map[string]struct {
		path   string
		change func([]byte) []byte
		code   fault.Code
	}{
		"flipped byte": {"/blobs/", func(b []byte) []byte { b[len(b)/2] ^= 1; return b }, fault.Corrupt},
		"short part":   {"/blobs/", func(b []byte) []byte { return b[:len(b)/2] }, fault.Corrupt},
		"long part":    {"/blobs/", func(b []byte) []byte { return append(b, b...) }, fault.Corrupt},
		"an image": {
			"/manifests/", replace(string(configType), "application/vnd.oci.image.config.v1+json"), fault.Invalid,
		},
		"newer":         {"/manifests/", replace("config.v1", "config.v2"), fault.Incompatible},
		"negative size": {"/manifests/", replace(`"size":`, `"size":-`), fault.Corrupt},
		"wrong size":    {"/manifests/", replace(`"size":`, `"size":1`), fault.Corrupt},
	} {
		t.Run(name, func(t *testing.T) {
			ref := serve(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				if r.Method != http.MethodGet || !strings.Contains(r.URL.Path, c.path) {
					return false
				}
				honest := httptest.NewRecorder()
				next.ServeHTTP(honest, r)
				w.Header().Set("Content-Type", honest.Header().Get("Content-Type"))
				_, _ = w.Write(c.change(honest.Body.Bytes()))
				return true
			}) + "/warm"
			_, err := Push(t.Context(), ref, exporter(t), anonymous)
			must(t, err)
			wantCode(t, pull(t, ref, anonymous), c.code)
		})
	}
}

func TestPushRetriesAPart(t *testing.T) {
	var uploads atomic.Int32
	ref := serve(t, func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if r.Method != http.MethodPatch || uploads.Add(1) != 2 {
			return false
		}
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	}) + "/warm"
	_, err := Push(t.Context(), ref, exporter(t), anonymous)
	must(t, err)
	must(t, pull(t, ref, anonymous))
	if uploads.Load() != 3 {
		t.Errorf("%d uploads, want the config and the part twice", uploads.Load())
	}
}

func TestFailedPushTagsNothing(t *testing.T) {
	var refuse atomic.Bool
	ref := serve(t, func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if !refuse.Load() || r.Method != http.MethodPost {
			return false
		}
		w.WriteHeader(http.StatusForbidden)
		return true
	}) + "/warm"
	export := exporter(t)
	_, err := push(t.Context(), ref, func(w io.Writer) error {
		return errors.Join(export(w), fault.New(fault.Corrupt, "a damaged pack"))
	}, anonymous, 300_000)
	wantCode(t, err, fault.Corrupt)

	_, err = push(t.Context(), ref, func(w io.Writer) error { refuse.Store(true); return export(w) }, anonymous,
		200_000)
	wantCode(t, err, fault.Unauthorized)
	refuse.Store(false)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err = Push(ctx, ref, func(w io.Writer) error { cancel(); return export(w) }, anonymous)
	wantCode(t, err, fault.Canceled)
	wantCode(t, pull(t, ref, anonymous), fault.NotFound)

	for _, bad := range []string{ref + "/UPPER CASE", ref + "@" + anyDigest} {
		_, err = Push(t.Context(), bad, export, anonymous)
		wantCode(t, err, fault.Invalid)
	}
}

var anyDigest = fmt.Sprintf("sha256:%x", sha256.Sum256(nil))

func FuzzParts(f *testing.F) {
	f.Add(fmt.Appendf(nil, `{"config":{"mediaType":%q},"layers":[{"mediaType":%q,"size":1,"digest":%q}]}`,
		configType, partType, anyDigest))
	f.Fuzz(func(t *testing.T, raw []byte) {
		parts, err := parseParts(raw)
		if fault.CodeOf(err) == fault.Internal || err == nil && (parts[0].Size <= 0 || len(parts[0].Digest.Hex) != 64) {
			t.Fatalf("got %v, %v", parts, err)
		}
	})
}

func TestPullGoesOnWhereItBrokeOff(t *testing.T) {
	for _, spoilt := range []bool{false, true} {
		var requests atomic.Int32
		ref := serve(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
			if r.Method != http.MethodGet || !strings.HasPrefix(r.URL.Path, "/v2/warm/") {
				return false
			}
			switch requests.Add(1) {
			case 1:
				w.WriteHeader(http.StatusServiceUnavailable)
			case 3:
				honest := httptest.NewRecorder()
				next.ServeHTTP(honest, r)
				body := honest.Body.Bytes()
				if spoilt {
					body[0] ^= 1
				}
				w.Header().Set("Content-Length", strconv.Itoa(len(body)))
				_, _ = w.Write(body[:len(body)/2])
			default:
				return false
			}
			return true
		}) + "/warm"
		_, err := Push(t.Context(), ref, exporter(t), anonymous)
		must(t, err)
		if spoilt {
			r, err := Pull(t.Context(), ref, anonymous)
			must(t, err)
			_, err = io.ReadAll(r)
			wantCode(t, err, fault.Corrupt)
			must(t, r.Close())
		} else if must(t, pull(t, ref, anonymous)); requests.Load() != 4 {
			t.Errorf("%d requests, want the manifest and the part twice each", requests.Load())
		}
	}
}
