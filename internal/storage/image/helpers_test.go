package image_test

import (
	"archive/tar"
	"bytes"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

type (
	entry = testimage.File
	layer = []entry
)

var anonymous = image.Options{Login: &image.Login{}}

func file(name, body string) entry { return entry{Header: tar.Header{Name: name}, Body: body} }
func dir(name string) entry        { return file(name+"/", "") }

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}}
}

func hardLink(name, target string) entry {
	return entry{Header: tar.Header{Name: name, Typeflag: tar.TypeLink, Linkname: target}}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func run(t *testing.T, command ...string) {
	t.Helper()
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", command, err, output)
	}
}

func build(t testing.TB, layers ...layer) string {
	return testimage.Build(t, "", image.Config{}, layers...)
}

// buildRaw makes an image of one layer. change, if given, may spoil it.
func buildRaw(t testing.TB, archive []byte, format types.MediaType, change func(*rawLayout)) string {
	path := t.TempDir()
	w := newRawLayout(path, runtime.GOARCH)
	check(w.AddLayer(bytes.NewReader(archive), format))
	if change != nil {
		change(w)
	}
	check(w.Finish())
	return "oci:" + path
}

type store struct {
	*image.Store
	dir string
}

func newStore(t testing.TB) store {
	path := t.TempDir()
	return store{must(image.Open(path, "")), path}
}

func (s store) wantEmpty(t *testing.T) {
	t.Helper()
	for _, e := range must(os.ReadDir(s.dir)) {
		if e.Name() != "lock" && e.Name() != "index.json" {
			t.Errorf("%s was left in the store", e.Name())
		}
	}
	if images := must(s.List()); len(images) > 0 {
		t.Errorf("the store lists %v", images)
	}
}

func wantError(t *testing.T, err error, code fault.Code, text string) {
	t.Helper()
	if fault.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		t.Errorf("got %s: %v\nwant %s: ...%s...", fault.CodeOf(err), err, code, text)
	}
}
