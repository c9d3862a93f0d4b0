//go:build vm && linux

package main

import (
	"io"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/u-root/u-root/pkg/cpio"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestMain(m *testing.M) {
	if isGuest() {
		log.Fatal(runGuest())
	}
	m.Run()
}

// vsockModules unpacks what the example needs from the bundle's initramfs, and lists it in load order.
func vsockModules(t *testing.T) (paths []string) {
	archive, err := os.Open(vmtest.Bundle(t).Initramfs())
	if err != nil {
		t.Fatal(err)
	}
	defer archive.Close()
	dir := t.TempDir()
	err = cpio.ForEachRecord(cpio.Newc.Reader(archive), func(r cpio.Record) error {
		if filepath.Dir(r.Name) != "lib/modules" {
			return nil
		}
		data, err := io.ReadAll(io.NewSectionReader(r, 0, int64(r.FileSize)))
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, filepath.Base(r.Name)), data, 0o600)
	})
	if err != nil {
		t.Fatal(err)
	}
	order, err := os.ReadFile(filepath.Join(dir, "order"))
	if err != nil {
		t.Fatal(err)
	}
	for name := range strings.FieldsSeq(string(order)) {
		if strings.Contains(name, "vsock") || name == "virtio_mmio.ko" {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return paths
}

func TestVMEachCopyKeepsItsOwnTotal(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), vmtest.Bundle(t).Kernel(), vsockModules(t), &out); err != nil {
		t.Fatal(err)
	}
	if want := "total: 100\ntotal: 101\ntotal: 102\ntotal: 103\n"; out.String() != want {
		t.Fatalf("got:\n%swant:\n%s", &out, want)
	}
}
