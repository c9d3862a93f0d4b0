package buildcontext

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

func TestTheContextFollowsItsIgnoreFile(t *testing.T) {
	dir, files := t.TempDir(), fstest.MapFS{}
	for name, text := range map[string]string{
		"Dockerfile":     "\ufeffFROM scratch\r\n",
		".dockerignore":  "\ufeff.*\r\n*ockerfile*\r\nout\r\n!out/kept\r\n**/*.key\r\n",
		"own.Dockerfile": "FROM scratch\n", "own.Dockerfile.dockerignore": "*\n!src",
		"out/kept": "", "out/lost": "", "src/id.key": "", "src/main": "",
	} {
		files[name] = &fstest.MapFile{Data: []byte(text)}
	}
	if err := os.CopyFS(dir, files); err != nil {
		t.Fatal(err)
	}
	for file, want := range map[string]string{
		"Dockerfile": "out/kept src/ src/main", "own.Dockerfile": "src/ src/id.key src/main",
	} {
		var archive bytes.Buffer
		options, pack, err := Resolve(types.BuildOptions{File: filepath.Join(dir, file)})
		if err == nil {
			err = pack(t.Context(), &archive)
		}
		var names []string
		r := tar.NewReader(&archive)
		for header, err := r.Next(); err == nil; header, err = r.Next() {
			names = append(names, header.Name)
		}
		if got := strings.Join(names, " "); err != nil || got != want || options.Text != "FROM scratch\n" {
			t.Errorf("%s: %q with %q, %v", file, options.Text, got, err)
		}
	}
	for file, want := range map[string]string{"none": "no such file", "src": "is a directory", "src/main": "is empty"} {
		_, _, err := Resolve(types.BuildOptions{File: filepath.Join(dir, file)})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", file, err)
		}
	}
}
