//go:build vm

package e2e

import (
	"archive/tar"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// loopbackRegistry serves an empty registry where both the test and the daemon reach it.
func loopbackRegistry(t *testing.T) (address string) {
	address = fmt.Sprint("127.0.0.1:", theDaemon(t).hostPort)
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	go func() { _ = server.Serve(listener) }() // it ends when it is closed
	t.Cleanup(func() { server.Close() })
	return address
}

func TestCLIImages(t *testing.T) {
	publish := func(ref, text string) string {
		parsed, err := name.ParseReference(ref)
		if err == nil {
			layout := testimage.Build(t, "", image.Config{},
				[]testimage.File{{Header: tar.Header{Name: "file"}, Body: text}})
			err = remote.Write(parsed, testimage.Load(t, layout))
		}
		if err != nil {
			t.Fatal(err)
		}
		return ref
	}
	address := loopbackRegistry(t)
	piped, drawn := publish(address+"/test/piped:1", "one"), publish(address+"/test/drawn:1", "two")

	r := kosa8(t, "image", "pull", piped)
	expectMatch(t, r.stdout, `^pulled `+piped+` \([0-9a-f]{12}, `)
	expectMatch(t, r.stderr, `^(\w+ [0-9a-f]{12}\n)+$`)

	screen := onTerminal(t, "image", "pull", drawn)
	screen.expectExit(0)
	expectMatch(t, screen.text(), `pulled `+drawn)

	local := testimage.Build(t, "", image.Config{}, []testimage.File{{Header: tar.Header{Name: "local"}}})
	expectKeys(t, kosa8JSON[any](t, "image", "pull", local), "refs digest size_bytes created")
	expectMatch(t, mustKosa8(t, "image", "ls"), `(?m)^`+piped+` +[0-9a-f]{12} `)
	mustKosa8(t, "image", "rm", piped, drawn, local)
	if listed := fmt.Sprint(
		kosa8JSON[[]any](t, "image", "ls"),
	); strings.Contains(listed, address) ||
		strings.Contains(listed, local) {
		t.Errorf("after rm: %s", listed)
	}
	expectFailure(t, 1, "not_found", "image", "pull", address+"/test/missing:1")
}

func TestCLISnapshots(t *testing.T) {
	name, file, ref := newSandbox(t), filepath.Join(t.TempDir(), "snapshot"), loopbackRegistry(t)+"/test/snapshot:1"
	guestShell(t, name, "echo warm >/tmp/state")
	expectKeys(t, kosa8JSON[any](t, "snapshot", "create", name, name), "name image created size_bytes stored_bytes")

	for _, args := range [][]string{{"snapshot", "export", name, file}, {"snapshot", "push", name, ref}} {
		if r := kosa8(t, args...); r.code != 0 || !strings.Contains(r.stderr, "every secret that the guest has seen") {
			t.Fatalf("kosa8 %q: %+v", args, r)
		}
	}
	expectMatch(t, mustKosa8(t, "snapshot", "import", file, name+"-imported"), `^imported snapshot `)
	screen := onTerminal(t, "snapshot", "pull", ref, name+"-pulled")
	screen.expectExit(0)
	expectMatch(t, screen.text(), `(?s)-pulled +downloading +\[[=>-]+\] .* of .*pulled snapshot `)
	expectMatch(t, mustKosa8(t, "snapshot", "ls"), `(?m)^`+name+`-imported +builtin `)

	if restored := kosa8JSON[jsonObject](
		t,
		"snapshot",
		"restore",
		name+"-pulled",
		name+"-again",
	); restored["state"] != "running" {
		t.Errorf("restored: %v", restored)
	}
	expectMatch(t, guestShell(t, name+"-again", "cat /tmp/state"), `^warm\n$`)
	expectFailure(t, 1, "corrupt", "snapshot", "import",
		filepath.Join(hostFolder(t, map[string]string{"cut": hostFile(file)[:100]}), "cut"), "cut")
	mustKosa8(t, "snapshot", "rm", name, name+"-imported", name+"-pulled")
	if listed := fmt.Sprint(kosa8JSON[[]any](t, "snapshot", "ls")); strings.Contains(listed, name) {
		t.Errorf("after rm: %s", listed)
	}
}
