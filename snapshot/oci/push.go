package oci

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// Parts keep within registries' limits on a layer, bound the temporary file, and make a retry cheap.
const defaultPartSize = 256 << 20

const progressInterval = 100 * time.Millisecond

// Push uploads what export writes, tags it ref once all of it is there, and returns its digest.
func Push(ctx context.Context, ref string, export func(io.Writer) error, opts Options) (digest string, err error) {
	if digest, err = push(ctx, ref, export, opts, defaultPartSize); err != nil {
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
	u := &uploader{ctx: ctx, registry: registry, opts: opts, partSize: partSize, sum: sha256.New()}
	if u.pusher, err = remote.NewPusher(registry.Options...); err != nil {
		return "", err
	}
	// The config goes first, so that a bad login is found before the export starts.
	empty := []byte("{}")
	config := describe(configType, sha256.Sum256(empty), int64(len(empty)))
	if err := u.upload(&blob{Descriptor: config, data: bytes.NewReader(empty)}); err != nil {
		return "", err
	}
	if u.spool, err = os.CreateTemp(opts.TempDir, "kosa8-push-"); err != nil {
		return "", err
	}
	defer u.spool.Close()
	// It holds the guest's secrets, so it must not outlive the process.
	if err := os.Remove(u.spool.Name()); err != nil {
		return "", err
	}
	if err := export(u); err != nil {
		return "", err
	}
	if err := u.sendPart(); err != nil {
		return "", err
	}
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: u.parts}
	raw, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	if err := u.pusher.Put(ctx, registry.Ref, rawManifest(raw)); err != nil {
		return "", registry.Explain(err)
	}
	opts.report(u.sent, u.sent)
	return fmt.Sprintf("sha256:%x", sha256.Sum256(raw)), nil
}

func describe(kind types.MediaType, sum [sha256.Size]byte, size int64) v1.Descriptor {
	digest := v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum[:])}
	return v1.Descriptor{MediaType: kind, Size: size, Digest: digest}
}

// uploader cuts what is written to it into parts, and sends each as it fills.
type uploader struct {
	ctx      context.Context
	registry *image.Remote
	pusher   *remote.Pusher
	opts     Options
	partSize int64

	spool   *os.File
	spooled int64
	sum     hash.Hash

	parts []v1.Descriptor
	sent  int64
}

func (u *uploader) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		piece := data[written:][:min(int64(len(data)-written), u.partSize-u.spooled)]
		if _, err := u.spool.WriteAt(piece, u.spooled); err != nil {
			return written, err
		}
		u.sum.Write(piece)
		written += len(piece)
		if u.spooled += int64(len(piece)); u.spooled == u.partSize {
			err = u.sendPart()
		}
	}
	return written, err
}

func (u *uploader) sendPart() error {
	if u.spooled == 0 {
		return nil
	}
	if len(u.parts) == maxParts {
		return fault.New(fault.Exhausted, "it is over %d GiB when compressed", maxParts*u.partSize>>30)
	}
	part := &blob{Descriptor: describe(partType, [sha256.Size]byte(u.sum.Sum(nil)), u.spooled), data: u.spool}
	done := make(chan error, 1)
	go func() { done <- u.upload(part) }()
	// Progress is polled so that it is never called by the HTTP client, which may read on after a failure.
	ticker := time.NewTicker(progressInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			u.opts.report(u.sent+part.read.Load(), 0)
		case err := <-done:
			if err != nil {
				return err
			}
			u.parts, u.sent, u.spooled = append(u.parts, part.Descriptor), u.sent+u.spooled, 0
			u.sum.Reset()
			u.opts.report(u.sent, 0)
			return nil
		}
	}
}

func (u *uploader) upload(b *blob) error {
	layer, err := partial.CompressedToLayer(b)
	if err != nil {
		return err
	}
	return u.registry.Explain(u.pusher.Upload(u.ctx, u.registry.Ref.Context(), layer))
}

// blob is a layer that can be read again for a retry.
type blob struct {
	v1.Descriptor
	data io.ReaderAt
	read atomic.Int64
}

func (b *blob) Digest() (v1.Hash, error)            { return b.Descriptor.Digest, nil }
func (b *blob) Size() (int64, error)                { return b.Descriptor.Size, nil }
func (b *blob) MediaType() (types.MediaType, error) { return b.Descriptor.MediaType, nil }

func (b *blob) Compressed() (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(b, 0, b.Descriptor.Size)), nil
}

func (b *blob) ReadAt(buf []byte, offset int64) (int, error) {
	n, err := b.data.ReadAt(buf, offset)
	b.read.Store(offset + int64(n))
	return n, err
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)        { return m, nil }
func (m rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }
