package debs

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs/debtest"
)

func sample(t testing.TB) []byte {
	return debtest.Build(t, "Package: tool\nVersion: 2+b1\nSource: kit (2)\nBuilt-Using: libc (= 3)\n",
		map[string]string{"usr/bin/tool": "program", "../../above": "x"})
}

func expectFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func TestUnpack(t *testing.T) {
	dir := t.TempDir()
	if err := Unpack(bytes.NewReader(sample(t)), dir); err != nil {
		t.Fatal(err)
	}
	expectFile(t, dir+"/usr/bin/tool", "program")
	expectFile(t, dir+"/above", "x")
	expectFile(t, filepath.Join(dir, SourcesFile), "tool 2+b1: apt-get source kit=2 (built using libc (= 3))\n")
}

func TestUnpackRefusesEveryTruncation(t *testing.T) {
	deb, dir := sample(t), t.TempDir()
	for size := range len(deb) - 1 { // the last byte may be padding
		want := fault.Corrupt
		if size < 8 {
			want = fault.Invalid
		}
		if err := Unpack(bytes.NewReader(deb[:size]), dir); fault.CodeOf(err) != want {
			t.Fatalf("%d of %d bytes: %v", size, len(deb), err)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(sample(f))
	f.Fuzz(func(t *testing.T, deb []byte) {
		parent := t.TempDir()
		if err := os.Mkdir(parent+"/tree", 0o700); err != nil {
			t.Fatal(err)
		}
		_ = Unpack(bytes.NewReader(deb), parent+"/tree")
		if entries, _ := os.ReadDir(parent); len(entries) != 1 {
			t.Fatalf("wrote outside its folder: %v", entries)
		}
	})
}
