package bundle

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func put(t testing.TB, dir, name, contents string) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, name), []byte(contents), 0o600); err != nil {
		t.Fatal(err)
	}
}

func sample(t testing.TB, dir, arch, release string) (manifest []byte) {
	for _, name := range contents {
		put(t, dir, name, "good")
	}
	m, err := Describe(dir, arch, release)
	if err != nil {
		t.Fatal(err)
	}
	manifest, _ = json.Marshal(m)
	put(t, dir, ManifestFile, string(manifest))
	return manifest
}

func TestFindTakesTheFirstPlace(t *testing.T) {
	prefix, home, named := t.TempDir(), t.TempDir(), t.TempDir()
	put(t, prefix+"/bin", "kosa8", "")
	program := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(prefix+"/bin/kosa8", program); err != nil {
		t.Fatal(err)
	}
	t.Setenv("KOSA8_BUNDLE", "")
	if _, err := FindFor(program, home); fault.CodeOf(err) != fault.Unavailable || !strings.Contains(err.Error(), "kosa8 setup") {
		t.Errorf("with no bundle: %v", err)
	}
	for _, dir := range []string{home + "/guest", prefix + "/share/kosa8/guest", named} {
		sample(t, dir, runtime.GOARCH, dir)
		if dir == named {
			t.Setenv("KOSA8_BUNDLE", named)
		}
		if b, err := FindFor(program, home); err != nil || b.KernelRelease != dir {
			t.Errorf("found %+v (%v), want %s", b, err, dir)
		}
	}
	sample(t, named, "riscv64", "")
	if _, err := FindFor(program, home); fault.CodeOf(err) != fault.Incompatible {
		t.Errorf("another architecture: %v", err)
	}
}

func TestDamageIsNamed(t *testing.T) {
	for _, c := range []struct {
		file, contents, says string
		code                 fault.Code
	}{
		{ManifestFile, `{"files": 1, "version": 2}`, "version 2", fault.Incompatible},
		{ManifestFile, `{"version": 1}`, "inconsistent", fault.Corrupt},
		{ManifestFile, `{`, ManifestFile, fault.Corrupt},
		{KernelFile, "cut", "kernel has 3 bytes", fault.Corrupt},
		{InitramfsFile, "g00d", "initramfs does not match", fault.Corrupt},
	} {
		dir := t.TempDir()
		sample(t, dir, "amd64", "")
		put(t, dir, c.file, c.contents)
		b, err := Load(dir)
		if err == nil {
			err = b.Verify()
		}
		if fault.CodeOf(err) != c.code || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s holding %s: %v", c.file, c.contents, err)
		}
	}
}

func FuzzManifest(f *testing.F) {
	dir := f.TempDir()
	f.Add(string(sample(f, dir, "amd64", "6.12")))
	f.Fuzz(func(t *testing.T, manifest string) {
		put(t, dir, ManifestFile, manifest)
		if b, err := Load(dir); err == nil && (b.Version != Version || b.Files[KernelFile].Size != 4) {
			t.Errorf("accepted %+v", b)
		}
	})
}
