package sandbox

import (
	"archive/tar"
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func TestAPullGoesOnAndARetryJoinsIt(t *testing.T) {
	img := testimage.Load(
		t,
		testimage.Build(t, "", image.Config{}, []testimage.File{{Header: tar.Header{Name: "f"}, Body: "x"}}),
	)
	layer := get(get(img.Layers())(t)[0].Digest())(t).Hex
	var fetches atomic.Int32
	asked, release := make(chan struct{}, 9), make(chan struct{})
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, layer) {
			fetches.Add(1)
			asked <- struct{}{}
			<-release
		}
		handler.ServeHTTP(w, r)
	}))
	defer server.Close()
	ref := server.Listener.Addr().String() + "/app"
	must(t, remote.Write(get(name.ParseReference(ref))(t), img))

	m, options := openPlain(t, t.TempDir()), RegistryOptions{Login: &Login{}, KeepPulling: true}
	impatient, giveUp := context.WithCancel(t.Context())
	go func() { <-asked; giveUp() }()
	wantCode(t, errorOf(m.fetch(impatient, ref, options)), fault.Canceled)
	close(release)
	get(m.fetch(t.Context(), ref, options))(t).unpin()
	if fetches.Load() != 1 {
		t.Errorf("the layer was fetched %d times", fetches.Load())
	}
}
