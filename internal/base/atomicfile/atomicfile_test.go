package atomicfile

import (
	"os"
	"path/filepath"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantOnly(t *testing.T, path, contents string) {
	t.Helper()
	got, err := os.ReadFile(path)
	must(t, err)
	entries, err := os.ReadDir(filepath.Dir(path))
	must(t, err)
	if string(got) != contents || len(entries) != 1 {
		t.Fatalf("got %q among %v, want only %q", got, entries, contents)
	}
}

func TestWriteReplacesPrivately(t *testing.T) {
	for _, write := range []func(string, []byte) error{Write, WriteNoSync} {
		path := filepath.Join(t.TempDir(), "state")
		must(t, write(path, []byte("the first")))
		must(t, write(path, []byte("second")))
		wantOnly(t, path, "second")
		info, err := os.Stat(path)
		must(t, err)
		if info.Mode().Perm() != 0o600 {
			t.Errorf("mode is %v", info.Mode())
		}
	}
}

func TestUncommittedFileChangesNothing(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	must(t, Write(path, []byte("old")))
	closed := (*File).Close
	killed := func(f *File) error {
		must(t, f.File.Close())
		return Clean(filepath.Dir(path))
	}
	for _, abandon := range []func(*File) error{closed, killed} {
		f, err := Create(path)
		must(t, err)
		_, err = f.WriteString("new")
		must(t, err)
		must(t, abandon(f))
		wantOnly(t, path, "old")
	}
}

func TestFailedRenameLeavesNoTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Mkdir(filepath.Join(dir, "taken"), 0o700))
	if Write(filepath.Join(dir, "taken"), nil) == nil {
		t.Fatal("replaced a folder")
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 1 {
		t.Fatalf("left %v", entries)
	}
}
