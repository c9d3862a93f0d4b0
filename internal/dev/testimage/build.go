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
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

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
	var c v1.Config
	var archives [][]byte
	if base != "" {
		c, archives = readBase(t, base)
	}
	for _, files := range layers {
		archives = append(archives, Tar(t, files...))
	}
	c.User, c.WorkingDir = cmp.Or(config.User, c.User), cmp.Or(config.WorkingDir, c.WorkingDir)
	lists := map[*[]string][]string{&c.Env: config.Env, &c.Entrypoint: config.Entrypoint, &c.Cmd: config.Cmd}
	for to, from := range lists {
		if from != nil {
			*to = from
		}
	}
	var openers []tarball.Opener
	for _, archive := range archives {
		openers = append(openers, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil })
	}
	dir := t.TempDir()
	must(t, WriteLayout(dir, c, openers))
	return "oci:" + dir
}

func readBase(t testing.TB, base string) (_ v1.Config, archives [][]byte) {
	t.Helper()
	stream, err := source.Stream(base, "")
	must(t, err)
	defer stream.Close()
	manifest, layers, err := source.ReadStream(stream)
	must(t, err)
	config, err := v1.ParseConfigFile(bytes.NewReader(manifest.Config))
	must(t, err)
	for _, layer := range manifest.Layers {
		archive, err := io.ReadAll(io.LimitReader(layers, layer.Size))
		must(t, err)
		archives = append(archives, archive)
	}
	return config.Config, archives
}

// WriteLayout writes an OCI layout of one image, tagged "latest". Its layers are gzipped unless options say otherwise.
func WriteLayout(dir string, config v1.Config, layers []tarball.Opener, options ...tarball.LayerOption) error {
	built := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	built, err := mutate.ConfigFile(built, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return err
	}
	options = append([]tarball.LayerOption{tarball.WithMediaType(types.OCILayer)}, options...)
	for _, open := range layers {
		layer, err := tarball.LayerFromOpener(open, options...)
		if err != nil {
			return err
		}
		if built, err = mutate.AppendLayers(built, layer); err != nil {
			return err
		}
	}
	tag := v1.Descriptor{Annotations: map[string]string{"org.opencontainers.image.ref.name": "latest"}}
	_, err = layout.Write(dir, mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: built, Descriptor: tag}))
	return err
}
