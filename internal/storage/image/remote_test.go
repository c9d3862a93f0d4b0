package image

import (
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

type fakeTransport struct{}

var errReached = errors.New("reached the network")

func (fakeTransport) RoundTrip(*http.Request) (*http.Response, error) { return nil, errReached }

func TestPlainHTTPOnlyOnLoopback(t *testing.T) {
	for address, want := range map[string]error{
		"http://127.0.0.9:5000": errReached, "http://[::1]:5000": errReached, "http://localhost": errReached,
		"https://registry.test": errReached,
		"http://192.168.1.1":    errPlainHTTP, "http://registry.test": errPlainHTTP,
		"http://127.0.0.1.test": errPlainHTTP,
	} {
		client := http.Client{Transport: guardedTransport{fakeTransport{}, time.Minute}}
		response, err := client.Get(address)
		if err == nil {
			response.Body.Close()
		}
		if !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", address, err, want)
		}
	}
}

func TestStalledDownloadEnds(t *testing.T) {
	for _, sendsHeaders := range []bool{false, true} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if sendsHeaders {
				w.(http.Flusher).Flush()
			}
			<-r.Context().Done()
		}))
		client := http.Client{Transport: guardedTransport{server.Client().Transport, 100 * time.Millisecond}}
		response, err := client.Get(server.URL)
		if err == nil {
			_, err = io.ReadAll(response.Body)
			response.Body.Close()
		}
		if !errors.Is(err, errStalled) || !worthRetrying(err) {
			t.Errorf("got %v", err)
		}
		server.Close()
	}
}

func TestCanonicalNames(t *testing.T) {
	for ref, want := range map[string]string{
		"node": "node:latest", "library/node:22": "node:22", name.DefaultRegistry + "/library/node:22": "node:22",
		"team/app":                           "team/app:latest",
		"localhost:5000/app":                 "localhost:5000/app:latest",
		name.DefaultRegistry + "/a.test/b:1": name.DefaultRegistry + "/a.test/b:1",
	} {
		if got := source.Canonical(ref); got != want {
			t.Errorf("canonical(%q) = %q, want %q", ref, got, want)
		}
	}
}

func init() { retryDelays = []time.Duration{0, 0, 0} }

func TestStalledUploadEnds(t *testing.T) {
	ended := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-ended }))
	defer server.Close()
	defer close(ended)
	client := http.Client{Transport: guardedTransport{server.Client().Transport, 100 * time.Millisecond}}
	for _, size := range []int64{10, 1 << 30} { // it takes all and does not answer, or stops taking
		response, err := client.Post(server.URL, "", io.LimitReader(rand.Reader, size))
		if err == nil {
			response.Body.Close()
		}
		if !errors.Is(err, errStalled) {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}
