// Package vmtest gives tests the files that a real guest boots from. Whatever is missing fails the test, and never
// skips it. It holds no locks.
package vmtest

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/u-root/u-root/pkg/cpio"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

// startDir is read before any test can change it.
var startDir, _ = os.Getwd()

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Checkout returns the root of the repository that the test was started in.
func Checkout(t testing.TB) string {
	t.Helper()
	for dir := startDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	t.Fatalf("%s is not inside the repository", startDir)
	return ""
}

// BuildDir returns the folder with the bin and share that `make` builds for the test's architecture.
func BuildDir(t testing.TB) string {
	t.Helper()
	cross := filepath.Join(Checkout(t), "build", runtime.GOARCH)
	if _, err := os.Stat(cross); err == nil {
		return cross
	}
	return filepath.Dir(cross)
}

// Bundle returns the bundle at $KOSA8_BUNDLE, or else the one that `make bundle` built.
func Bundle(t testing.TB) *bundle.Bundle {
	t.Helper()
	dir := os.Getenv("KOSA8_BUNDLE")
	if dir == "" {
		dir = filepath.Join(BuildDir(t), "share/kosa8/guest")
	}
	b, err := bundle.Open(dir)
	check(t, err)
	return b
}

// PackedKernel returns the path of the guest kernel as its package has it: a bzImage on amd64.
func PackedKernel(t testing.TB) string {
	t.Helper()
	tree, err := debs.Fetch(t.Context(), debs.GuestKernel(runtime.GOARCH))
	check(t, err)
	kernel, err := distrokernel.Find(tree)
	check(t, err)
	return kernel.Packed
}

// Busybox returns the path of a static BusyBox. The file is not executable.
func Busybox(t testing.TB) string {
	t.Helper()
	tree, err := debs.Fetch(t.Context(), debs.Busybox(runtime.GOARCH))
	check(t, err)
	path, err := debs.FindBusybox(tree)
	check(t, err)
	return path
}

// Initramfs returns the path of an initramfs with the bundle's modules, and the static program init as /init.
// extra maps further paths in the guest to files on the host.
func Initramfs(t testing.TB, init string, extra map[string]string) string {
	t.Helper()
	original, err := os.Open(Bundle(t).Initramfs())
	check(t, err)
	defer original.Close()
	files := map[string][]byte{}
	check(t, cpio.ForEachRecord(cpio.Newc.Reader(original), func(r cpio.Record) (err error) {
		if strings.HasPrefix(r.Name, "lib/modules/") {
			files["/"+r.Name], err = io.ReadAll(io.NewSectionReader(r, 0, int64(r.FileSize)))
		}
		return err
	}))
	files["/init"], err = os.ReadFile(init)
	check(t, err)
	for inside, outside := range extra {
		files[inside], err = os.ReadFile(outside)
		check(t, err)
	}
	archive, err := initramfs.Build(files, nil)
	check(t, err)
	path := filepath.Join(t.TempDir(), "initramfs")
	check(t, os.WriteFile(path, archive, 0o600))
	return path
}
