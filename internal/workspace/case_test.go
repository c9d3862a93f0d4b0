package workspace

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type onRead func()

func (f onRead) Read([]byte) (int, error) { f(); return 0, io.EOF }

// A hard link, made between the two entries, has the second name lead to the first file, as it would on a Mac.
func TestTwoNamesForOneFileAreRefused(t *testing.T) {
	var stream bytes.Buffer
	dst, archive, second := t.TempDir(), tar.NewWriter(&stream), 0
	err := archive.WriteHeader(&tar.Header{Name: "top", Typeflag: tar.TypeDir, Mode: 0o755})
	for _, name := range []string{"a", "A"} {
		second = stream.Len()
		err = errors.Join(err, archive.WriteHeader(&tar.Header{Name: "top/" + name, Mode: 0o644, Size: 1}))
		_, _ = archive.Write([]byte(name))
		err = errors.Join(err, archive.Flush())
	}
	if err = errors.Join(err, archive.Close()); err != nil {
		t.Fatal(err)
	}
	ignoreCase := onRead(func() { _ = os.Link(dst+"/top/a", dst+"/top/A") }) // on a Mac it is there already
	_, err = Receive(io.MultiReader(bytes.NewReader(stream.Next(second)), ignoreCase, &stream), "top", dst, Limits{})
	if kept, _ := os.ReadFile(dst + "/top/A"); fault.CodeOf(err) != fault.Conflict || string(kept) != "a" ||
		!strings.Contains(err.Error(), `"top/a" and "top/A"`) {
		t.Errorf("got %v, and the file holds %q", err, kept)
	}
}
