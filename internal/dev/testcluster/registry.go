package testcluster

import (
	"crypto/rand"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// A Registry is a real one, behind a proxy that wants a login and counts the bodies' bytes.
type Registry struct {
	Host           string
	Direct         string // the same registry, with no login or count
	Password       string // of the user "user"
	Pushed, Pulled atomic.Int64
	Requests       atomic.Int64
	Down           atomic.Bool
}

// StartRegistry lasts as long as the test.
func StartRegistry(t testing.TB) *Registry {
	r := &Registry{Direct: testimage.StartRegistry(t), Password: rand.Text()}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Direct})
	proxy.ErrorLog = log.New(io.Discard, "", 0) // of clients that were killed
	proxy.ModifyResponse = func(response *http.Response) error {
		response.Body = counted{response.Body, &r.Pulled}
		return nil
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if r.Requests.Add(1); r.Down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		if _, password, _ := request.BasicAuth(); password != r.Password {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		request.Body = counted{request.Body, &r.Pushed}
		proxy.ServeHTTP(w, request)
	}))
	t.Cleanup(server.Close)
	r.Host = strings.TrimPrefix(server.URL, "http://")
	return r
}

type counted struct {
	io.ReadCloser
	total *atomic.Int64
}

func (c counted) Read(p []byte) (int, error) {
	n, err := c.ReadCloser.Read(p)
	c.total.Add(int64(n))
	return n, err
}
