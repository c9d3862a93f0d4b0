package testimage

import (
	"archive/tar"
	"bytes"
	"cmp"
	"io"
	"runtime"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage/layout"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// File is an entry of a layer. Without a Typeflag it is a regular file, or a folder if its name ends
// in a slash. Without a Mode it has 0644, or 0755 for a folder.
type File struct {
	tar.Header
	Body string
}

// Tar returns files as an uncompressed layer.
func Tar(t testing.TB, files ...File) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, f := range files {
		if f.Typeflag == tar.TypeDir || f.Typeflag == 0 && strings.HasSuffix(f.Name, "/") {
			f.Typeflag, f.Mode = tar.TypeDir, cmp.Or(f.Mode, 0o755)
		}
		f.Mode, f.Size, f.Format = cmp.Or(f.Mode, 0o644), int64(len(f.Body)), cmp.Or(f.Format, tar.FormatPAX)
		must(t, w.WriteHeader(&f.Header))
		_, err := io.WriteString(w, f.Body)
		must(t, err)
	}
	must(t, w.Close())
	return out.Bytes()
}

// Build returns the reference of a new OCI layout: base, a local reference or "", with gzipped layers
// on top. The fields that config leaves empty keep base's values.
func Build(t testing.TB, base string, config image.Config, layers ...[]File) string {
	t.Helper()
	dir := t.TempDir()
	out := layout.New(dir, runtime.GOARCH)
	if base != "" {
		copyBase(t, out, base)
	}
	for _, files := range layers {
		must(t, out.AddLayer(bytes.NewReader(Tar(t, files...)), layout.Gzip))
	}
	c := &out.Config.Config
	c.User, c.WorkingDir = cmp.Or(config.User, c.User), cmp.Or(config.WorkingDir, c.WorkingDir)
	for to, from := range map[*[]string][]string{&c.Env: config.Env, &c.Entrypoint: config.Entrypoint, &c.Cmd: config.Cmd} {
		if from != nil {
			*to = from
		}
	}
	must(t, out.Finish())
	return "oci:" + dir
}

func copyBase(t testing.TB, out *layout.Writer, base string) {
	t.Helper()
	stream, err := source.Stream(base, "")
	must(t, err)
	defer stream.Close()
	manifest, layers, err := source.ReadStream(stream)
	must(t, err)
	config, err := v1.ParseConfigFile(bytes.NewReader(manifest.Config))
	must(t, err)
	out.Config.Config = config.Config
	for i, layer := range manifest.Layers {
		must(t, out.AddStoredLayer(io.LimitReader(layers, layer.Size), config.RootFS.DiffIDs[i]))
	}
}
