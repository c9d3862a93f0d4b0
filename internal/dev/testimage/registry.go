package testimage

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const registryConfig = `version: 0.1
log: {level: info, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: %q}, delete: {enabled: true}}
http: {addr: "127.0.0.1:0", secret: test}
`

var listening = regexp.MustCompile(`listening on (127\.0\.0\.1:\d+)`)

// Registry serves an oci:DIR from a real registry for as long as the test runs, and returns its reference there.
func Registry(t testing.TB, ociRef string) string {
	t.Helper()
	ref, err := name.ParseReference(StartRegistry(t) + "/test/image:latest")
	must(t, err)
	must(t, remote.Write(ref, Load(t, ociRef), remote.WithContext(t.Context())))
	return ref.String()
}

// Load opens the image in an oci:DIR.
func Load(t testing.TB, ociRef string) v1.Image {
	t.Helper()
	index, err := layout.ImageIndexFromPath(strings.TrimPrefix(ociRef, "oci:"))
	must(t, err)
	manifest, err := index.IndexManifest()
	must(t, err)
	image, err := index.Image(manifest.Manifests[0].Digest)
	must(t, err)
	return image
}

// StartRegistry runs an empty docker-registry on loopback for as long as the test runs, and returns its HOST:PORT.
func StartRegistry(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	config := filepath.Join(dir, "config.yml")
	must(t, os.WriteFile(config, fmt.Appendf(nil, registryConfig, dir), 0o600))
	server := exec.Command("docker-registry", "serve", config)
	log, err := server.StderrPipe()
	must(t, err)
	if err := server.Start(); err != nil {
		t.Fatalf("%v: run scripts/deps", err)
	}
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	deadline := time.AfterFunc(2*time.Minute, func() { _ = server.Process.Kill() })
	defer deadline.Stop()
	var seen strings.Builder
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return match[1]
		}
		fmt.Fprintln(&seen, lines.Text())
	}
	t.Fatalf("docker-registry did not start:\n%s", &seen)
	return ""
}
