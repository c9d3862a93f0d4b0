// Package testimage gives tests their images: the real ones that scripts/test-images makes, small ones
// built on the spot, and a real registry on loopback. It holds no locks.
package testimage

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// Dev is the reference of an image of the distribution with Node.js, npm, Python, pytest, Redis, git, make and curl.
func Dev(t testing.TB) string { return "oci:" + built(t, "dev") }

// Node is the reference of an image of the distribution with only Node.js. It is Dev's lowest layers.
func Node(t testing.TB) string { return "oci:" + built(t, "node") }

// Docker is the reference of an image of the distribution with Docker, buildah, PostgreSQL, BusyBox and curl.
func Docker(t testing.TB) string { return "oci:" + built(t, "docker") }

func built(t testing.TB, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("the real images take long to build and convert")
	}
	dir := filepath.Join(vmtest.Checkout(t), "build", "images", name)
	if _, err := os.Stat(filepath.Join(dir, "index.json")); err != nil {
		t.Fatalf("build/images/%s is missing: run scripts/test-images", name)
	}
	return dir
}

// Seed starts a store in dir that already has Dev, Node and Docker, which take long to convert in the lab.
func Seed(t testing.TB, dir string) {
	t.Helper()
	must(t, SeedFrom(built(t, "store"), dir))
}

// SeedFrom starts a store in dir that links to the images of another.
func SeedFrom(store, dir string) error {
	index, err := os.ReadFile(filepath.Join(store, "index.json"))
	if err = errors.Join(err, os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	converted, err := filepath.Glob(filepath.Join(store, "*.erofs"))
	for _, name := range converted {
		err = errors.Join(err, os.Symlink(name, filepath.Join(dir, filepath.Base(name))))
	}
	return errors.Join(err, os.WriteFile(filepath.Join(dir, "index.json"), index, 0o600))
}

// Convert returns ref as a file system, which lasts as long as the test.
func Convert(t testing.TB, ref string) *image.File {
	t.Helper()
	store, err := image.Open(t.TempDir(), "")
	must(t, err)
	converted, err := store.Get(t.Context(), ref, image.Options{Login: &image.Login{}})
	must(t, err)
	file, err := store.Open(converted.Digest)
	must(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
