// Package workerimage builds the image of a cluster's pods: the kosa8 program, and the authorities that this machine
// trusts. The same files give the same digest. It holds no locks.
package workerimage

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
)

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// Build makes an image of a program for Linux on arch.
func Build(program, arch string) (v1.Image, error) {
	code, err := os.ReadFile(program)
	if err != nil {
		return nil, fault.New(fault.Unavailable, "%w", err)
	}
	if file, err := elf.NewFile(bytes.NewReader(code)); err != nil || file.Machine != machines[arch] ||
		file.Section(".interp") != nil {
		return nil, fault.New(fault.Incompatible, "%s is not a static program for linux/%s", program, arch)
	}
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	add := func(name string, mode int64, data []byte) { // a buffer cannot fail
		_ = files.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(data))})
		_, _ = files.Write(data)
	}
	add("kosa8", 0o755, code)
	for _, path := range secret.SystemBundles {
		if authorities, err := os.ReadFile(path); err == nil {
			add(secret.SystemBundles[0][1:], 0o644, authorities)
			break
		}
	}
	if err := files.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithCompressedCaching, tarball.WithMediaType(types.OCILayer))
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/kosa8"}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
