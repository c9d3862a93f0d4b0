package image_test

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func TestHiddenThingsLeaveNoTrace(t *testing.T) {
	steering := entry{
		Header: tar.Header{
			Name:       "d/",
			PAXRecords: map[string]string{"SCHILY.xattr.trusted.overlay.redirect": "/hunter2"},
		},
	}
	converted := testimage.Convert(t, build(
		t,
		layer{file("key", "hunter2"), file("a/b/old", "hunter2"), file("implied", "hunter2")},
		layer{
			file("a/b/new", ""),
			file(".wh.a", ""),
			file(".wh.key", ""),
			file("implied/x", ""),
			file(".wh...", ""),
			steering,
		},
	))
	if bytes.Contains(must(io.ReadAll(io.NewSectionReader(converted, 0, converted.Size))), []byte("hunter2")) {
		t.Error("a removed file is still on the device")
	}
	got := slices.Sorted(maps.Keys(image.ReadEROFS(t, converted)))
	if want := []string{"/", "/a", "/a/b", "/a/b/new", "/d", "/implied", "/implied/x"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestCompressionDoesNotChangeTheResult(t *testing.T) {
	digests := map[string]bool{}
	for _, format := range []types.MediaType{plainLayer, gzipLayer, zstdLayer} {
		digests[testimage.Convert(t, buildRaw(t, testimage.Tar(t, file("a", "b")), format, nil)).Digest] = true
	}
	if len(digests) != 1 {
		t.Errorf("got %v", digests)
	}
}

// Stored recipes stand for these bytes, so a change here needs a new converterVersion.
func TestOutputIsStable(t *testing.T) {
	converted := testimage.Convert(t,
		build(t, layer{file("a/b", strings.Repeat("c", 5000)), symlink("d", "a"), hardLink("e", "d/b")}))
	if got := image.ContentSum(
		must(io.ReadAll(io.NewSectionReader(converted, 0, converted.Size))),
	); got != "e81c407e660ec8df03593555fd8a0d5234a22c73435f94249c1cf27470aa1a55" {
		t.Errorf("the bytes now hash to %s", got)
	}
}

func TestBadImagesAreRefused(t *testing.T) {
	good := testimage.Tar(t, file("a", strings.Repeat("b", 2000)))
	var huge bytes.Buffer
	check(tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: 65 << 30}))
	spoiled := func(change func(*rawLayout)) string { return buildRaw(t, good, gzipLayer, change) }
	flipped := buildRaw(t, good, plainLayer, nil)
	blob := filepath.Join(strings.TrimPrefix(flipped, "oci:"), "blobs/sha256", image.ContentSum(good))
	check(os.WriteFile(blob, bytes.Replace(good, []byte("bbb"), []byte("bxb"), 1), 0o600))

	for name, c := range map[string]struct {
		ref  string
		code fault.Code
		text string
	}{
		"huge file":  {buildRaw(t, huge.Bytes(), gzipLayer, nil), fault.Exhausted, "size limit of 64 GiB"},
		"huge layer": {spoiled(func(w *rawLayout) { w.Layers[0].Size = 65 << 30 }), fault.Exhausted, "size limit"},
		"many layers": {
			spoiled(func(w *rawLayout) { w.Layers = slices.Repeat(w.Layers, 251) }), fault.Exhausted, "251 layers",
		},
		"deep":      {build(t, layer{file(strings.Repeat("d/", 256)+"f", "")}), fault.Exhausted, "depth limit"},
		"long path": {build(t, layer{file(strings.Repeat("d", 5000), "")}), fault.Exhausted, "4096 bytes"},
		"huge env": {
			spoiled(func(w *rawLayout) { w.Config.Config.Env = []string{strings.Repeat("e", 300<<10)} }),
			fault.Exhausted, "environment",
		},
		"zstd window": {
			buildRaw(t, []byte("\x28\xb5\x2f\xfd\x00\x88\x01\x00\x00"), plainLayer, nil), fault.Exhausted,
			"zstd window",
		},
		"symlink loop": {
			build(t, layer{symlink("a", "b"), symlink("b", "a"), file("a/x", "")}), fault.Invalid, "loop",
		},
		"link to host":   {build(t, layer{hardLink("a", "../../../etc/passwd")}), fault.Invalid, "not in the image"},
		"link to folder": {build(t, layer{dir("d"), hardLink("d/a", "d")}), fault.Invalid, "folder"},
		"file as parent": {build(t, layer{file("a", ""), file("a/\x1b[2J", "")}), fault.Invalid, `"a/\x1b[2J"`},
		"file as root":   {build(t, layer{file(".", "")}), fault.Invalid, "cannot name a file"},
		"owner":          {build(t, layer{{Header: tar.Header{Name: "a", Uid: 1 << 32}}}), fault.Invalid, "32 bits"},
		"cut short":      {buildRaw(t, good[:1000], gzipLayer, nil), fault.Corrupt, "cut short"},
		"not a tar": {
			buildRaw(t, bytes.Repeat([]byte("junk"), 500), zstdLayer, nil), fault.Corrupt, "layer 1 of 1",
		},
		"flipped bit": {flipped, fault.Corrupt, "its digest is"},
		"false diff id": {
			spoiled(func(w *rawLayout) { w.Config.RootFS.DiffIDs[0] = w.Layers[0].Digest }), fault.Corrupt,
			"its digest is",
		},
		"no diff ids": {
			spoiled(func(w *rawLayout) { w.Config.RootFS.DiffIDs = nil }), fault.Corrupt, "configuration has 0",
		},
		"other CPU": {
			spoiled(func(w *rawLayout) { w.Config.Architecture = "s390x" }), fault.Incompatible, "linux/s390x",
		},
		"other OS": {
			spoiled(func(w *rawLayout) { w.Config.OS = "windows" }), fault.Incompatible, "linux/" + runtime.GOARCH,
		},
		"no such folder": {"oci:" + filepath.Join(t.TempDir(), "none"), fault.NotFound, "none"},
		"bad reference":  {"Not An Image", fault.Invalid, "not an image reference"},
		"unknown digest": {"sha256:" + strings.Repeat("0", 64), fault.NotFound, "not in the store"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			_, err := s.Get(t.Context(), c.ref, anonymous)
			wantError(t, err, c.code, c.text)
			s.wantEmpty(t)
		})
	}
}

// BenchmarkConvert reports the process's peak memory, so run one case at a time.
func BenchmarkConvert(b *testing.B) {
	for name, ref := range map[string]func(testing.TB) string{"dev": testimage.Dev, "limits": imageAtTheLimits} {
		b.Run(name, func(b *testing.B) {
			ref := ref(b)
			for b.Loop() {
				b.SetBytes(testimage.Convert(b, ref).Size)
			}
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			b.ReportMetric(float64(memory.Sys)/(1<<20), "peak-MiB")
		})
	}
}

// imageAtTheLimits has the most entries and name bytes allowed, in one folder.
func imageAtTheLimits(t testing.TB) string {
	r, w := io.Pipe()
	go func() {
		archive := tar.NewWriter(w)
		for i := range erofs.MaxEntries {
			check(archive.WriteHeader(&tar.Header{Name: fmt.Sprintf("%0*d", erofs.MaxNameBytes/erofs.MaxEntries, i)}))
		}
		w.CloseWithError(archive.Close())
	}()
	path := t.TempDir()
	out := newRawLayout(path, runtime.GOARCH)
	check(out.AddLayer(r, zstdLayer))
	check(out.Finish())
	return "oci:" + path
}

func TestConfigIsKept(t *testing.T) {
	want := image.Config{
		Env:        []string{"A=b"},
		User:       "1:2",
		WorkingDir: "/srv",
		Entrypoint: []string{"sh", "-c"},
		Cmd:        []string{"true"},
	}
	converted := testimage.Convert(t,
		testimage.Build(t, testimage.Build(t, "", want, layer{file("a", "")}), image.Config{}, layer{file("b", "")}))
	if got := must(
		json.Marshal(converted.Config),
	); !bytes.Equal(got, must(json.Marshal(want))) ||
		len(image.ReadEROFS(t, converted)) != 3 {
		t.Errorf("got %s", got)
	}
}
