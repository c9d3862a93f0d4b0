//go:build vm

package compat

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/kosa8-vmm/kosa8/vmm"
)

func (v version) bundle() string { return filepath.Join(v.tree, "build", "share", "kosa8", "guest") }

// releaseWithBundle also has the release assemble its bundle, from downloads that it shares with no other version.
func releaseWithBundle(t *testing.T) version {
	t.Helper()
	v := release(t)
	cached(t, "bundle", func() {
		goCache := strings.TrimSpace(output(t, tool(v.tree, "go", "env", "GOCACHE")))
		assemble := tool(v.tree, "make", "bundle")
		assemble.Env = append(assemble.Env, "GOCACHE="+goCache, "XDG_CACHE_HOME="+t.TempDir())
		output(t, assemble)
	})
	return v
}

// todayWithBundle is what make has built.
func todayWithBundle(t *testing.T) version {
	t.Helper()
	v := version{"today's code", checkout, filepath.Join(checkout, "build", "bin")}
	if _, err := os.Stat(v.bundle()); err != nil {
		t.Fatalf("%v; run `make build bundle` first", err)
	}
	return v
}

// upgradeScript runs the release's daemon and, once that has stopped, today's on the same home. Its process group ends
// with its input, so that nothing outlives the test.
const upgradeScript = `
	exec 3<&0
	{ cat <&3; kill -KILL 0; } >/dev/null 2>&1 &
	[ -z "${KOSA8_LAB:-}" ] || KOSA8_HOME=$TMPDIR/home
	KOSA8_BUNDLE=$2 "$1/kosa8" daemon run --verbose --log-level warn --listen "127.0.0.1:$3" &&
	KOSA8_BUNDLE=$5 "$4/kosa8" daemon run --verbose --log-level warn --listen "127.0.0.1:$6"`

// A host is where the daemons run: this machine, or one lab. Their clients stay outside, at this machine's own speed.
type host struct {
	token, releasePort, todayPort string
	registry                      string // HOST:PORT, the same on both sides
	ended                         chan struct{}
}

func startHost(t *testing.T, released, current version) *host {
	t.Helper()
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	h := &host{token: rand.Text(), registry: server.Listener.Addr().String(), ended: make(chan struct{})}
	h.releasePort, h.todayPort = twoFreePorts(t)

	args := []string{"sh", "-c", upgradeScript, "sh",
		released.bin, released.bundle(), h.releasePort, current.bin, current.bundle(), h.todayPort}
	if err := vmm.Check(); err != nil {
		t.Logf("%v\nso the daemons run in the lab", err)
		args = append([]string{"kosa8-lab", "run", "--publish", h.releasePort + "," + h.todayPort,
			"--host-port", portOf(h.registry), "--"}, args...)
	}
	cmd := newUser(t, current, "KOSA8_TOKEN="+h.token).command(t, args[0], args[1:]...)
	var printed bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &printed, &printed, &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel, cmd.WaitDelay = nil, 0 // it lasts longer than any one command may
	input, err := cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	go func() {
		defer close(h.ended)
		_ = cmd.Wait() // it is killed in the end
	}()
	t.Cleanup(func() {
		input.Close()
		if <-h.ended; t.Failed() {
			t.Logf("the daemons printed:\n%s", &printed)
		}
	})
	return h
}

// connect returns a user of a version's programs, once the daemon at port answers.
func (h *host) connect(t *testing.T, v version, port string) *user {
	t.Helper()
	u := newUser(t, v, "KOSA8_HOST=127.0.0.1:"+port, "KOSA8_TOKEN="+h.token, "KOSA8_BUNDLE="+v.bundle())
	deadline := time.After(commandTimeout)
	for u.command(t, "kosa8", "image", "ls").Run() != nil {
		select {
		case <-h.ended:
			t.Fatal("the daemon ended before it answered")
		case <-deadline:
			t.Fatal("the daemon does not answer")
		case <-time.After(500 * time.Millisecond):
		}
	}
	return u
}

func portOf(address string) string { return address[strings.LastIndex(address, ":")+1:] }

func twoFreePorts(t *testing.T) (first, second string) {
	for _, port := range []*string{&first, &second} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		defer listener.Close()
		*port = portOf(listener.Addr().String())
	}
	return first, second
}

// serveImage puts a version's BusyBox image in the registry, with /origin added, until withdraw is called.
func (h *host) serveImage(t *testing.T, v version, origin string) (ref string, withdraw func()) {
	t.Helper()
	dir := t.TempDir()
	output(t, tool(dir, "tar", "-xf", filepath.Join(v.bundle(), "builtin.tar")))
	index, err := layout.ImageIndexFromPath(dir)
	must(t, err)
	manifest, err := index.IndexManifest()
	must(t, err)
	image, err := index.Image(manifest.Manifests[0].Digest)
	must(t, err)

	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	must(t, w.AddFS(fstest.MapFS{"origin": {Data: []byte(origin + "\n"), Mode: 0o644}}))
	must(t, w.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(archive.Bytes())), nil
	})
	must(t, err)
	image, err = mutate.AppendLayers(image, layer)
	must(t, err)

	tag, err := name.ParseReference(h.registry + "/compat/" + origin + ":latest")
	must(t, err)
	must(t, remote.Write(tag, image))
	return tag.String(), func() { must(t, remote.Delete(tag)) }
}
