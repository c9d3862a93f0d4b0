package parts

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"hash"
	"io"
	"os"
	"sync/atomic"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// An Uploader sends blobs to one repository.
type Uploader struct {
	TempDir  string // where the part that is being sent is kept; empty means the system's
	PartSize int64  // 0 is DefaultSize

	registry *image.Remote
	pusher   *remote.Pusher
}

// NewUploader does not use the network yet.
func NewUploader(registry *image.Remote) (*Uploader, error) {
	pusher, err := remote.NewPusher(registry.Options...)
	return &Uploader{registry: registry, pusher: pusher}, err
}

// Blob uploads a small blob whole.
func (u *Uploader) Blob(ctx context.Context, kind types.MediaType, data []byte) (v1.Descriptor, error) {
	about := describe(kind, sha256.Sum256(data), int64(len(data)))
	return about, u.upload(ctx, &blob{Descriptor: about, data: bytes.NewReader(data)})
}

// Stream uploads what write writes.
func (u *Uploader) Stream(ctx context.Context, kind types.MediaType, write func(io.Writer) error,
	progress Progress) ([]v1.Descriptor, error) {
	spool, err := os.CreateTemp(u.TempDir, "kosa8-push-")
	if err != nil {
		return nil, err
	}
	defer spool.Close()
	// It holds the guest's secrets, so it must not outlive the process.
	if err := os.Remove(spool.Name()); err != nil {
		return nil, err
	}
	c := &cutter{
		Uploader: u, ctx: ctx, kind: kind, progress: progress, partSize: cmp.Or(u.PartSize, DefaultSize),
		spool: spool, sum: sha256.New(),
	}
	if err := write(c); err != nil {
		return nil, err
	}
	if err := c.sendPart(); err != nil {
		return nil, err
	}
	progress.report(c.sent, c.sent)
	return c.parts, nil
}

// A cutter cuts what is written to it into parts, and sends each as it fills.
type cutter struct {
	*Uploader
	ctx      context.Context
	kind     types.MediaType
	progress Progress
	partSize int64

	spool   *os.File
	spooled int64
	sum     hash.Hash

	parts []v1.Descriptor
	sent  int64
}

func (c *cutter) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		piece := data[written:][:min(int64(len(data)-written), c.partSize-c.spooled)]
		if _, err := c.spool.WriteAt(piece, c.spooled); err != nil {
			return written, err
		}
		c.sum.Write(piece)
		written += len(piece)
		if c.spooled += int64(len(piece)); c.spooled == c.partSize {
			err = c.sendPart()
		}
	}
	return written, err
}

func (c *cutter) sendPart() error {
	if c.spooled == 0 {
		return nil
	}
	if len(c.parts) == MaxCount {
		return fault.New(fault.Exhausted, "it is over %d GiB when compressed", MaxCount*c.partSize>>30)
	}
	part := &blob{Descriptor: describe(c.kind, [sha256.Size]byte(c.sum.Sum(nil)), c.spooled), data: c.spool}
	done := make(chan error, 1)
	go func() { done <- c.upload(c.ctx, part) }()
	// Progress is polled so that it is never called by the HTTP client, which may read on after a failure.
	ticker := time.NewTicker(progressInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			c.progress.report(c.sent+part.read.Load(), 0)
		case err := <-done:
			if err != nil {
				return err
			}
			c.parts, c.sent, c.spooled = append(c.parts, part.Descriptor), c.sent+c.spooled, 0
			c.sum.Reset()
			c.progress.report(c.sent, 0)
			return nil
		}
	}
}

func (u *Uploader) upload(ctx context.Context, b *blob) error {
	layer, err := partial.CompressedToLayer(b)
	if err != nil {
		return err
	}
	return u.registry.Explain(u.pusher.Upload(ctx, u.registry.Ref.Context(), layer))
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
