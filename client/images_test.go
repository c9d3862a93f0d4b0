package client_test

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

const (
	// noiseSize is several windows.
	noiseSize = 3 << 20

	registryUser     = "robot"
	registryPassword = "hunter2hunter2"
)

func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

func noisyImage(t *testing.T) string {
	return testimage.Build(t, "", image.Config{},
		[]testimage.File{{Header: tar.Header{Name: "noise"}, Body: string(noise(noiseSize))}})
}

// privateRegistry returns the HOST:PORT of an empty registry that needs a login.
func privateRegistry(t *testing.T) string {
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != registryUser || password != registryPassword {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func dockerConfig(t *testing.T, content string) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(content), 0o600))
	t.Setenv("DOCKER_CONFIG", dir)
}

func TestLocalImageIsStreamed(t *testing.T) {
	// The daemon runs in another folder, where this relative path means nothing.
	c, dir := onDemand(t, t.TempDir()), strings.TrimPrefix(noisyImage(t), "oci:")
	t.Chdir(filepath.Dir(dir))
	ctx, ref := t.Context(), "oci:"+filepath.Base(dir)

	var stages []string
	stored := get(
		c.PullImage(ctx, ref,
			client.RegistryOptions{Progress: func(p client.Progress) { stages = append(stages, p.Stage) }}),
	)(
		t,
	)
	if stored.Size < noiseSize || !slices.Equal(stored.Refs, []string{"oci:" + dir}) ||
		!slices.Contains(stages, "done") {
		t.Errorf("stored %+v, with the stages %q", stored, stages)
	}
	// This time the daemon answers without reading the layers.
	if again := get(
		c.PullImage(ctx, ref, client.RegistryOptions{}),
	)(
		t,
	); again.Digest != stored.Digest ||
		len(get(c.Images(ctx))(t)) != 1 {
		t.Errorf("the second pull gave %+v", again)
	}
	must(t, c.RemoveImage(ctx, ref))
	get(c.PullImage(ctx, ref, client.RegistryOptions{}))(t)
	if pruned := get(
		c.Prune(ctx, client.PruneOptions{}),
	)(
		t,
	); len(pruned.Images) != 1 ||
		len(get(c.Images(ctx))(t)) != 0 {
		t.Errorf("pruned %+v", pruned)
	}
}

func TestLoginsComeFromTheClient(t *testing.T) {
	ctx, home, host := t.Context(), t.TempDir(), privateRegistry(t)
	ref := host + "/team/app:1"
	must(t, remote.Write(get(name.ParseReference(ref))(t), testimage.Load(t, noisyImage(t)),
		remote.WithAuth(&authn.Basic{Username: registryUser, Password: registryPassword})))
	encoded := base64.StdEncoding.EncodeToString([]byte(registryUser + ":" + registryPassword))
	loggedIn := fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, host, encoded)

	// The daemon inherits a good login, and must not lend it.
	dockerConfig(t, loggedIn)
	c := onDemand(t, home)
	get(c.StartDaemon(ctx))(t)
	dockerConfig(t, "{}")
	refused(t, second(c.PullImage(ctx, ref, client.RegistryOptions{})), "unauthorized", host)
	dockerConfig(t, "{damaged")
	refused(t, second(c.PullImage(ctx, ref, client.RegistryOptions{})), "unauthorized", "config.json is damaged")

	get(
		c.PullImage(ctx, ref,
			client.RegistryOptions{Login: &client.Login{Username: registryUser, Password: registryPassword}}),
	)(
		t,
	)
	must(t, c.RemoveImage(ctx, ref))
	dockerConfig(t, loggedIn)
	var done int64
	get(
		c.PullImage(ctx, ref, client.RegistryOptions{Progress: func(p client.Progress) { done = max(done, p.Done) }}),
	)(
		t,
	)
	if done < noiseSize {
		t.Errorf("progress reached %d bytes", done)
	}
	must(t, c.StopDaemon(ctx))
	for _, file := range []string{"daemon.log", "daemon.err"} {
		if text := get(
			os.ReadFile(filepath.Join(home, file)),
		)(
			t,
		); bytes.Contains(text, []byte(registryPassword)) ||
			bytes.Contains(text, []byte(encoded)) {
			t.Errorf("%s holds the login:\n%s", file, text)
		}
	}
}

func TestCreateFailsBeforeSendingAnImageThatCannotRun(t *testing.T) {
	c := serve(t, daemon.Options{})
	cause := c.Check(t.Context())
	_, err := c.Create(t.Context(), "web", client.Config{Image: noisyImage(t)})
	refused(t, err, "unavailable", "")
	if sent := len(get(c.Images(t.Context()))(t)) > 0; sent != (cause == nil) {
		t.Errorf("Check gave %v, and sending the image is %v", cause, sent)
	}
}

func TestAStoredImageNeedsNoCredentialHelper(t *testing.T) {
	c, dir := serve(t, daemon.Options{}), t.TempDir()
	ref := testimage.Registry(t, noisyImage(t))
	must(t, os.WriteFile(dir+"/docker-credential-locked", []byte("#!/bin/sh\necho >>\"$0.ran\"; exit 1\n"), 0o755))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	dockerConfig(t, `{"credsStore": "locked"}`)
	get(c.PullImage(t.Context(), ref, client.RegistryOptions{}))(t)
	must(t, os.Remove(dir+"/docker-credential-locked.ran"))
	refused(t, second(c.Create(t.Context(), "box", client.Config{Image: ref, CPUs: -1})), "invalid_argument", "cpus")
	if _, err := os.Stat(dir + "/docker-credential-locked.ran"); err == nil {
		t.Error("the helper ran")
	}
}
