package image_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

func streamOf(ref string) []byte {
	stream := must(source.Stream(ref, ""))
	defer stream.Close()
	return must(io.ReadAll(stream))
}

func TestEveryKindOfRefGivesTheSameImage(t *testing.T) {
	repeated := layer{file("a", "1")}
	ref, files := build(t, repeated, layer{file("b", "2")}, repeated), t.TempDir()
	run(t, "skopeo", "--insecure-policy", "copy", ref, "oci-archive:"+files+"/oci.tar:v1")
	run(t, "skopeo", "--insecure-policy", "copy", ref, "docker-archive:"+files+"/docker.tar:localhost/app:v1")
	run(t, "gzip", "-k", files+"/docker.tar")
	want := testimage.Convert(t, ref).Digest
	for _, other := range []string{
		ref + ":latest", "oci-archive:" + files + "/oci.tar", "oci-archive:" + files + "/oci.tar:v1",
		"docker-archive:" + files + "/docker.tar",
		"docker-archive:" + files + "/docker.tar.gz:localhost/app:v1", testimage.Registry(t, ref),
	} {
		if got := testimage.Convert(t, other).Digest; got != want {
			t.Errorf("%s gave %s, want %s", other, got, want)
		}
	}
}

func TestImport(t *testing.T) {
	s, stream := newStore(t), streamOf(build(t, layer{file("a", "1")}))
	for _, size := range []int{0, 10, len(stream) - 1} {
		_, err := s.Import(t.Context(), "app", bytes.NewReader(stream[:size]), anonymous)
		wantError(t, err, fault.Corrupt, `"app"`)
	}
	ctx, cancel := context.WithCancel(t.Context())
	_, err := s.Import(ctx, "app", bytes.NewReader(stream), image.Options{Progress: func(image.Progress) { cancel() }})
	wantError(t, err, fault.Canceled, "")
	s.wantEmpty(t)

	first := must(s.Import(t.Context(), "app", bytes.NewReader(stream), anonymous))
	header, _, _ := bytes.Cut(stream, []byte("\n"))
	again := must(s.Import(t.Context(), "other", strings.NewReader(string(header)+"\n"), anonymous))
	if again.Digest != first.Digest || !slices.Equal(again.Refs, []string{"app", "other"}) {
		t.Errorf("without its layers, a cached image gave %+v", again)
	}
}

func TestRemoveAndPrune(t *testing.T) {
	s, stream := newStore(t), streamOf(build(t, layer{file("a", "1")}))
	must(s.Import(t.Context(), "one", bytes.NewReader(stream), anonymous))
	kept := must(s.Import(t.Context(), "two", bytes.NewReader(stream), anonymous))
	other := must(s.Get(t.Context(), build(t, layer{file("b", "2")}), anonymous))
	always := func(string) bool { return true }
	check(s.Remove("one", always))
	wantError(t, s.Remove("one", nil), fault.NotFound, "one")
	wantError(t, s.Remove("two", always), fault.WrongState, "in use")

	removed := must(s.Prune(func(i image.Image) bool { return i.Digest == kept.Digest }))
	if left := must(
		s.List(),
	); len(removed) != 1 || removed[0].Digest != other.Digest || len(left) != 1 ||
		!slices.Equal(left[0].Refs, []string{"two"}) {
		t.Errorf("pruned %v and left %v", removed, left)
	}
	open := must(s.Open(kept.Digest))
	defer open.Close()
	check(s.Remove(kept.Digest[len("sha256:"):][:12], nil))
	s.wantEmpty(t)
	must(open.ReadAt(make([]byte, 1), open.Size-1))
}

func TestAdopt(t *testing.T) {
	ref := build(t, layer{file("a", "honest")})
	original := testimage.Convert(t, ref)
	data := must(io.ReadAll(io.NewSectionReader(original, 0, original.Size)))
	s := newStore(t)

	_, err := s.Adopt(t.Context(), original.Image,
		bytes.NewReader(bytes.Replace(data, []byte("honest"), []byte("forged"), 1)))
	wantError(t, err, fault.Corrupt, "does not match")
	claim := original.Image
	claim.Config.Env = []string{"LD_PRELOAD=/a"}
	_, err = s.Adopt(t.Context(), claim, bytes.NewReader(data))
	wantError(t, err, fault.Corrupt, "does not match")
	_, err = s.Adopt(t.Context(), original.Image, bytes.NewReader(data[:5000]))
	wantError(t, err, fault.Corrupt, "cut short")
	_, err = s.Adopt(t.Context(), image.Image{Digest: "../../x", Size: 4096}, nil)
	wantError(t, err, fault.Corrupt, "bad digest")
	s.wantEmpty(t)

	if adopted := must(
		s.Adopt(t.Context(), original.Image, bytes.NewReader(data)),
	); adopted.Digest != original.Digest ||
		len(adopted.Refs) > 0 {
		t.Errorf("adopted %+v", adopted)
	}
	must(s.Adopt(t.Context(), original.Image, iotest.ErrReader(errors.New("read again"))))
	must(s.Get(t.Context(), ref, anonymous))
	if images := must(s.List()); len(images) != 1 {
		t.Errorf("the same image is stored %d times", len(images))
	}
}

func TestDamagedStore(t *testing.T) {
	s, ref := newStore(t), build(t, layer{file("a", "1")})
	stored := must(s.Get(t.Context(), ref, anonymous))
	check(os.Truncate(must(filepath.Glob(s.dir + "/*.erofs"))[0], 100))
	_, err := s.Open(stored.Digest)
	wantError(t, err, fault.Corrupt, "pull it again")
	must(s.Get(t.Context(), ref, anonymous))
	must(s.Open(stored.Digest)).Close()

	check(s.Remove(ref, nil))
	for _, left := range []string{"tmp-123", strings.Repeat("a", 64) + ".erofs"} {
		check(os.WriteFile(filepath.Join(s.dir, left), nil, 0o600))
	}
	must(image.Open(s.dir, ""))
	s.wantEmpty(t)

	for index, code := range map[string]fault.Code{
		`{"version":2,"images":[]}`: fault.Incompatible, `{"vers`: fault.Corrupt, `{"refs":null}`: fault.Corrupt,
	} {
		check(os.WriteFile(filepath.Join(s.dir, "index.json"), []byte(index), 0o600))
		_, err = image.Open(s.dir, "")
		wantError(t, err, code, s.dir)
	}
}

func TestAnotherOpenerSparesAnImageBeingWritten(t *testing.T) {
	original, s := testimage.Convert(t, build(t, layer{file("a", "1")})), newStore(t)
	r, w := io.Pipe()
	go func() {
		must(io.Copy(w, io.NewSectionReader(original, 0, 1)))
		must(image.Open(s.dir, ""))
		must(io.Copy(w, io.NewSectionReader(original, 1, original.Size-1)))
	}()
	must(s.Open(must(s.Adopt(t.Context(), original.Image, r)).Digest)).Close()
}

func TestSeededStoreConvertsNothing(t *testing.T) {
	path := t.TempDir()
	testimage.Seed(t, path)
	s := must(image.Open(path, ""))
	for _, ref := range []string{testimage.Node(t), testimage.Dev(t)} {
		seeded := must(
			s.Get(t.Context(), ref, image.Options{Progress: func(image.Progress) { t.Error("a layer was converted") }}),
		)
		must(s.Open(seeded.Digest)).Close()
	}
}
