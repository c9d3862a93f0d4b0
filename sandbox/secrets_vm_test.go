//go:build vm && linux

package sandbox

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcert"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
)

// holds reports whether a stream has a text anywhere.
func holds(t *testing.T, r io.Reader, text string) bool {
	window := make([]byte, len(text)+1<<20)
	for {
		n, err := io.ReadFull(r, window[len(text):])
		if bytes.Contains(window[:len(text)+n], []byte(text)) {
			return true
		} else if n < 1<<20 {
			if err != io.EOF && err != io.ErrUnexpectedEOF {
				t.Fatal(err)
			}
			return false
		}
		copy(window, window[1<<20:])
	}
}

func wantNowhere(t *testing.T, dir, text string) {
	t.Helper()
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && bytes.Contains(get(os.ReadFile(path))(t), []byte(text)) {
			t.Errorf("%s has %s", path, text)
		}
		return err
	}))
}

// inSnapshot searches a snapshot's memory, disk and records as they are before compression.
func inSnapshot(t *testing.T, m *Manager, name, text string) (found []string) {
	stored := get(m.openSnapshot(name))(t)
	defer stored.Close()
	for _, part := range []string{memoryStream, diskStream} {
		stream := get(stored.Stream(part))(t)
		for _, extent := range get(stream.Extents())(t) {
			if holds(t, io.NewSectionReader(stream, extent.Offset, extent.Length), text) {
				found = append(found, part)
				break
			}
		}
	}
	for _, part := range []string{sandboxBlob, guestBlob, stateBlob} {
		if bytes.Contains(stored.Blob(part), []byte(text)) {
			found = append(found, part)
		}
	}
	return found
}

func TestVMSecretsWorkAndStayOnTheHost(t *testing.T) {
	first, second := "sk-"+rand.Text(), "sk-"+rand.Text()
	which := map[string]string{first: "first", second: "second", secret.Placeholder("KEY"): "placeholder"}
	server := testcert.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		switch key := which[strings.TrimPrefix(r.Header.Get("Key")+password, "Bearer ")]; {
		case key == "":
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case strings.HasSuffix(r.URL.Path, "/info/refs"):
			fmt.Fprintf(w, "%040d\trefs/heads/%s\n", 1, key)
		default:
			fmt.Fprint(w, key)
		}
	}), "one.example.com")
	m := manager(t)
	useFakeInternet(t)
	m.outside.Roots = testcert.Roots(server)
	m.outside.Dial = func(ctx context.Context, _ string, _ netip.AddrPort) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}
	wantCode(t, errorOf(m.Create(t.Context(), "web", Config{Secrets: []string{"KEY"}})), fault.NotFound)
	get(m.SetSecret("KEY", first, []string{"one.example.com"}))(t)
	s := create(
		t,
		"web",
		Config{Image: testimage.Dev(t), Secrets: []string{"KEY"}, EgressAllow: []string{"one.example.com"}},
	)

	const curl = `curl -sS -H "Key: Bearer $KEY" https://one.example.com/`
	expect(t, s, curl+` -w ' %{http_version}'`, "first 2")
	expect(t, s, `curl -sS --http1.1 -u "me:$KEY" https://one.example.com/ -w ' %{http_version}'`, "first 1.1")
	expect(t, s, `git ls-remote --heads "https://me:$KEY@one.example.com/r" | cut -f2`, "refs/heads/first")
	expect(t, s, `python3 -c 'import os, ssl, urllib.request as u
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
print(u.urlopen(u.Request("https://one.example.com", headers={"Key": os.environ["KEY"]}), context=strict).read())'`,
		"b'first'")
	expect(t, s, `node -e 'https.get("https://one.example.com", {headers: {Key: process.env.KEY}},
	r => r.pipe(process.stdout))'`, "first")
	if exit, _ := try(
		t,
		s,
		"curl -sS https://other.example.org/",
	); !strings.Contains(
		exit.Refused,
		"dns other.example.org",
	) {
		t.Errorf("a refused name gave %+v", exit)
	}
	if exit, _ := try(
		t,
		s,
		`echo $KEY >/tmp/key; [ "$(grep -c BEGIN $SSL_CERT_FILE)" -gt 50 ]`,
	); exit != (Exit{DurationMS: exit.DurationMS}) {
		t.Errorf("the bundle lacks the public authorities, or an old refusal was told again: %+v", exit)
	}

	child := fork(t, s, 1)[0]
	get(m.SetSecret("KEY", second, nil))(t)
	expect(t, child, curl, "second")
	sh(t, child, "sync")
	get(child.Snapshot(t.Context(), "keyed"))(t)
	defer func() { must(t, m.RemoveSnapshot("keyed")) }()
	if found := inSnapshot(t, m, "keyed", secret.Placeholder("KEY")); fmt.Sprint(found) != "[memory disk]" {
		t.Fatalf("the search finds the placeholder only in %v, and so proves nothing", found)
	}
	told := string(get(json.Marshal([]any{get(child.Inspect(t.Context()))(t), get(m.Secrets())(t), m.Jobs()}))(t))
	for _, value := range []string{first, second} {
		if found := inSnapshot(t, m, "keyed", value); found != nil || strings.Contains(told, value) {
			t.Errorf("the value is in %v, or in %s", found, told)
		}
		wantNowhere(t, m.path(recordsDir), value)
	}

	must(t, child.Stop(t.Context()))
	must(t, child.Start(t.Context()))
	expect(t, child, curl, "second")
	must(t, m.RemoveSecret("KEY"))
	expect(t, s, curl+" -k", "placeholder") // it now meets the server's own certificate
}

func TestVMAnImportedSnapshotGetsOnlyTheSecretsThatAreGranted(t *testing.T) {
	m := manager(t)
	get(m.SetSecret("KEY", "value", []string{"one.example.com"}))(t)
	get(create(t, "web", Config{Secrets: []string{"KEY"}}).Snapshot(t.Context(), "own"))(t)
	var file bytes.Buffer
	must(t, m.ExportSnapshot(t.Context(), "own", &file))
	get(m.ImportSnapshot(t.Context(), &file, "imported"))(t)
	defer func() {
		must(t, errors.Join(m.RemoveSnapshot("own"), m.RemoveSnapshot("imported"), m.RemoveSecret("KEY")))
	}()
	for _, c := range []struct {
		snapshot      string
		granted, want []string
	}{{"own", nil, []string{"KEY"}}, {"imported", nil, nil}, {"imported", []string{"KEY"}, []string{"KEY"}}} {
		s := get(m.Restore(t.Context(), c.snapshot, "", RestoreOptions{Secrets: c.granted}))(t)
		if got := inner(
			s,
		).policy.Secrets(); !slices.Equal(got, c.want) ||
			(sh(t, s, "echo $KEY") == "") != (got == nil) {
			t.Errorf("%+v has %q", c, got)
		}
	}
}

func TestVMSecretsAndEgressRulesHoldThroughAProxy(t *testing.T) {
	server := testcert.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Key"))
	}), "only-the-proxy-knows.example.com")
	asked := make(chan string, 8)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- r.Method + " " + r.Host
		to, dialErr := net.Dial("tcp", server.Listener.Addr().String())
		from, _, err := http.NewResponseController(w).Hijack()
		if err := errors.Join(dialErr, err); err != nil {
			t.Error(err)
			return
		}
		defer from.Close()
		fmt.Fprint(from, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(to, from); to.Close() }()
		_, _ = io.Copy(from, to)
	}))
	defer proxy.Close()
	m, internet := manager(t), useFakeInternet(t)
	m.outside.Roots = testcert.Roots(server)
	m.outside.Proxy = func(*url.URL) (*url.URL, error) { return url.Parse(proxy.URL) }
	const host = "only-the-proxy-knows.example.com"
	get(m.SetSecret("PROXIED", "the value", []string{host}))(t)
	defer func() { must(t, m.RemoveSecret("PROXIED")) }()
	s := create(t, "web", Config{Image: testimage.Dev(t), Secrets: []string{"PROXIED"}, EgressAllow: []string{host}})
	expect(t, s, `curl -sS -H "Key: $PROXIED" https://`+host+`; curl -s https://other.example.org || echo , refused`,
		"the value, refused")
	if internet.wantDialled(t); len(asked) != 1 || <-asked != "CONNECT "+host+":443" {
		t.Error("the proxy was not asked for the allowed name alone")
	}
}
