package image_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"hash"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// The ways to store a layer.
const (
	plainLayer = types.OCIUncompressedLayer
	gzipLayer  = types.OCILayer
	zstdLayer  = types.OCILayerZStd
)

// rawLayout writes an OCI layout without checking it, so a test may spoil its fields until Finish.
type rawLayout struct {
	Config v1.ConfigFile
	Layers []v1.Descriptor
	dir    string
}

// newRawLayout starts an image for Linux on arch.
func newRawLayout(dir, arch string) *rawLayout {
	return &rawLayout{
		dir:    dir,
		Config: v1.ConfigFile{OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"}},
	}
}

// AddLayer compresses a tar archive and puts it on top.
func (w *rawLayout) AddLayer(archive io.Reader, format types.MediaType) error {
	plain := sha256.New()
	archive = io.TeeReader(archive, plain)
	layer, err := w.addBlob(format, func(out io.Writer) (err error) {
		var compressor io.WriteCloser
		switch format {
		case gzipLayer:
			compressor = gzip.NewWriter(out)
		case zstdLayer:
			if compressor, err = zstd.NewWriter(out, zstd.WithEncoderConcurrency(1)); err != nil {
				return err
			}
		default:
			_, err = io.Copy(out, archive)
			return err
		}
		_, err = io.Copy(compressor, archive)
		return errors.Join(err, compressor.Close())
	})
	w.Layers, w.Config.RootFS.DiffIDs = append(w.Layers, layer), append(w.Config.RootFS.DiffIDs, hashOf(plain))
	return err
}

// Finish writes the configuration, the manifest and, last, index.json.
func (w *rawLayout) Finish() error {
	config, err := w.addDocument(types.OCIConfigJSON, w.Config)
	if err != nil {
		return err
	}
	manifest, err := w.addDocument(types.OCIManifestSchema1,
		v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: w.Layers})
	if err != nil {
		return err
	}
	manifest.Annotations = map[string]string{"org.opencontainers.image.ref.name": "latest"}
	index, err := json.Marshal(v1.IndexManifest{SchemaVersion: 2, Manifests: []v1.Descriptor{manifest}})
	if err != nil {
		return err
	}
	if err := os.WriteFile(
		filepath.Join(w.dir, "oci-layout"),
		[]byte(`{"imageLayoutVersion":"1.0.0"}`),
		0o644,
	); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(w.dir, "index.json"), index, 0o644)
}

func (w *rawLayout) addDocument(format types.MediaType, document any) (v1.Descriptor, error) {
	data, err := json.Marshal(document)
	if err != nil {
		return v1.Descriptor{}, err
	}
	return w.addBlob(format, func(out io.Writer) error {
		_, err := bytes.NewReader(data).WriteTo(out)
		return err
	})
}

func (w *rawLayout) addBlob(format types.MediaType, write func(io.Writer) error) (v1.Descriptor, error) {
	blobs := filepath.Join(w.dir, "blobs", "sha256")
	if err := os.MkdirAll(blobs, 0o755); err != nil {
		return v1.Descriptor{}, err
	}
	file, err := os.Create(filepath.Join(blobs, "part"))
	if err != nil {
		return v1.Descriptor{}, err
	}
	defer file.Close()
	stored := sha256.New()
	if err := write(io.MultiWriter(file, stored)); err != nil {
		return v1.Descriptor{}, err
	}
	size, err := file.Seek(0, io.SeekCurrent)
	blob := v1.Descriptor{MediaType: format, Size: size, Digest: hashOf(stored)}
	return blob, errors.Join(err, os.Rename(file.Name(), filepath.Join(blobs, blob.Digest.Hex)))
}

func hashOf(h hash.Hash) v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(h.Sum(nil))}
}
