package bundle

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/manifest"
)

func put(t testing.TB, dir, name, contents string) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, name), []byte(contents), 0o600); err != nil {
		t.Fatal(err)
	}
}

func sample(t testing.TB, dir, arch, release string) (encoded []byte) {
	for _, name := range []string{manifest.KernelFile, manifest.InitramfsFile, manifest.BuiltinFile} {
		put(t, dir, name, "good")
	}
	m, err := manifest.Describe(dir, arch, release)
	if err != nil {
		t.Fatal(err)
	}
	encoded, _ = json.Marshal(m)
	put(t, dir, manifest.FileName, string(encoded))
	return encoded
}

func TestFindTakesTheFirstPlace(t *testing.T) {
	prefix, home, named := t.TempDir(), t.TempDir(), t.TempDir()
	put(t, prefix+"/bin", "kosa8", "")
	program := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(prefix+"/bin/kosa8", program); err != nil {
		t.Fatal(err)
	}
	t.Setenv("KOSA8_BUNDLE", "")
	if _, err := FindFor(program, home); fault.CodeOf(err) != fault.Unavailable ||
		!strings.Contains(err.Error(), "kosa8 setup") {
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
		{manifest.FileName, `{"files": 1, "version": 2}`, "version 2", fault.Incompatible},
		{manifest.FileName, `{"version": 1}`, "inconsistent", fault.Corrupt},
		{manifest.FileName, `{`, manifest.FileName, fault.Corrupt},
		{manifest.KernelFile, "cut", "kernel has 3 bytes", fault.Corrupt},
		{manifest.InitramfsFile, "g00d", "initramfs does not match", fault.Corrupt},
	} {
		dir := t.TempDir()
		sample(t, dir, runtime.GOARCH, "")
		put(t, dir, c.file, c.contents)
		b, err := Open(dir)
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
	f.Fuzz(func(t *testing.T, text string) {
		put(t, dir, manifest.FileName, text)
		if b, err := manifest.Read(
			dir,
		); err == nil &&
			(b.Version != manifest.Version || b.Files[manifest.KernelFile].Size != 4) {
			t.Errorf("accepted %+v", b)
		}
	})
}
