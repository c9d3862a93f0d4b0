package oci

import (
	"context"
	"fmt"
	"io"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/parts"
)

// Push uploads what export writes, tags it ref once all of it is there, and returns its digest.
func Push(ctx context.Context, ref string, export func(io.Writer) error, opts Options) (digest string, err error) {
	if digest, err = push(ctx, ref, export, opts, parts.DefaultSize); err != nil {
		return "", fmt.Errorf("push the snapshot: %w", err)
	}
	return digest, nil
}

func push(ctx context.Context, ref string, export func(io.Writer) error, opts Options, partSize int64) (string, error) {
	registry, err := image.Connect(ctx, ref, opts.Login, opts.PublicOnly)
	if err != nil {
		return "", err
	}
	if _, tagged := registry.Ref.(name.Tag); !tagged {
		return "", fault.New(fault.Invalid, "a digest cannot be pushed to: give NAME:TAG")
	}
	u, err := parts.NewUploader(registry)
	if err != nil {
		return "", err
	}
	u.TempDir, u.PartSize = opts.TempDir, partSize
	// The config goes first, so that a bad login is found before the export starts.
	var manifest v1.Manifest
	if manifest.Config, err = u.Blob(ctx, configType, []byte("{}")); err != nil {
		return "", err
	}
	if manifest.Layers, err = u.Stream(ctx, partType, export, opts.Progress); err != nil {
		return "", err
	}
	return u.Tag(ctx, registry.Ref, manifest)
}

// Pull returns the export that was pushed as ref. A part is checked against its digest as it ends,
// so act on the bytes only once they have been read to the end.
func Pull(ctx context.Context, ref string, opts Options) (io.ReadCloser, error) {
	registry, err := image.Connect(ctx, ref, opts.Login, opts.PublicOnly)
	if err != nil {
		return nil, err
	}
	var layers []v1.Descriptor
	puller, manifest, err := registry.Open(ctx)
	if err == nil {
		layers, err = parseParts(manifest)
	}
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", registry.Ref, err)
	}
	return parts.Download(ctx, registry, puller, layers, opts.Progress), nil
}
