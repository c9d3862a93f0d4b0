package oci

import (
	"context"
	"fmt"
	"io"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// Pull returns the export that was pushed as ref. A part is checked against its digest as it ends,
// so act on the bytes only once they have been read to the end.
func Pull(ctx context.Context, ref string, opts Options) (io.ReadCloser, error) {
	registry, err := image.Connect(ctx, ref, opts.Login, opts.PublicOnly)
	if err != nil {
		return nil, err
	}
	d := &downloader{ctx: ctx, registry: registry, opts: opts}
	if d.puller, err = remote.NewPuller(registry.Options...); err != nil {
		return nil, err
	}
	manifest, err := d.puller.Get(ctx, registry.Ref)
	if err != nil {
		return nil, d.failure(registry.Explain(err))
	}
	if d.parts, d.total, err = parseParts(manifest.Manifest); err != nil {
		return nil, d.failure(err)
	}
	return d, nil
}

// downloader reads the parts one after another.
type downloader struct {
	ctx      context.Context
	registry *image.Remote
	puller   *remote.Puller
	opts     Options

	parts []v1.Descriptor // not yet begun
	body  io.ReadCloser   // the current one
	left  int64           // of body
	err   error

	done, total int64
	reported    time.Time
}

func (d *downloader) failure(err error) error { return fmt.Errorf("pull %s: %w", d.registry.Ref, err) }

func (d *downloader) Read(buf []byte) (n int, err error) {
	for n == 0 && len(buf) > 0 && d.err == nil {
		if d.body == nil && len(d.parts) == 0 {
			d.err = io.EOF
		} else if n, err = d.readPart(buf); err != nil {
			d.err = d.failure(err)
		}
	}
	d.done += int64(n)
	if n > 0 && (d.done == d.total || time.Since(d.reported) >= progressInterval) {
		d.reported = time.Now()
		d.opts.report(d.done, d.total)
	}
	return n, d.err
}

func (d *downloader) readPart(buf []byte) (int, error) {
	if d.body == nil {
		layer, err := d.puller.Layer(d.ctx, d.registry.Ref.Context().Digest(d.parts[0].Digest.String()))
		if err != nil {
			return 0, d.registry.Explain(err)
		}
		body, err := layer.Compressed()
		if err != nil {
			return 0, d.registry.Explain(err)
		}
		d.body, d.left, d.parts = body, d.parts[0].Size, d.parts[1:]
	}
	n, err := d.body.Read(buf)
	d.left -= int64(n)
	ended := err == io.EOF //nolint:errorlint // only a bare EOF means that the digest matched
	switch {
	case d.left < 0, ended && d.left > 0:
		return 0, fault.New(fault.Corrupt, "a part is not the size that the manifest gives")
	case ended:
		err, d.body = d.body.Close(), nil
	}
	return n, d.registry.Explain(err)
}

func (d *downloader) Close() error {
	body := d.body
	d.body, d.err = nil, io.ErrClosedPipe
	if body == nil {
		return nil
	}
	return body.Close()
}
