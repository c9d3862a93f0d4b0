package parts

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// Download returns the parts, joined. Each is checked against its digest as it ends, so act on the bytes only once
// they have been read to the end.
func Download(ctx context.Context, registry *image.Remote, puller *remote.Puller, parts []v1.Descriptor,
	progress Progress) io.ReadCloser {
	return &downloader{
		ctx: ctx, registry: registry, puller: puller, progress: progress,
		parts: parts, total: Size(parts), sum: sha256.New(),
	}
}

// downloader reads the parts one after another.
type downloader struct {
	ctx      context.Context
	registry *image.Remote
	puller   *remote.Puller
	progress Progress

	parts []v1.Descriptor // the first is being read
	body  io.ReadCloser   // nil before a part, and after it broke off
	given int64           // of the part
	sum   hash.Hash       // of what was given, which may come from several attempts
	err   error

	done, total int64
	reported    time.Time
}

func (d *downloader) Read(buf []byte) (n int, err error) {
	for n == 0 && len(buf) > 0 && d.err == nil {
		if len(d.parts) == 0 {
			d.err = io.EOF
		} else if n, err = d.readPart(buf); err != nil {
			d.err = fmt.Errorf("pull %s: %w", d.registry.Ref, err)
		}
	}
	d.done += int64(n)
	if n > 0 && (d.done == d.total || time.Since(d.reported) >= progressInterval) {
		d.reported = time.Now()
		d.progress.report(d.done, d.total)
	}
	return n, d.err
}

func (d *downloader) readPart(buf []byte) (n int, err error) {
	part := d.parts[0]
	buf = buf[:min(int64(len(buf)), part.Size-d.given)]
	if err = d.registry.Retry(d.ctx, func() (err error) { n, err = d.readOn(buf); return err }); err != nil {
		return 0, err
	}
	d.sum.Write(buf[:n])
	if d.given += int64(n); d.given < part.Size {
		return n, nil
	}
	more, _ := io.CopyN(io.Discard, d.body, 1) // all that matters has come
	if more > 0 || hex.EncodeToString(d.sum.Sum(nil)) != part.Digest.Hex {
		return 0, fault.New(fault.Corrupt, "the download is damaged: a part does not match its digest")
	}
	d.sum.Reset()
	d.parts, d.given = d.parts[1:], 0
	return n, d.closeBody()
}

// readOn reads from where the part was left, asking for it again if it broke off.
func (d *downloader) readOn(buf []byte) (n int, err error) {
	if d.body == nil {
		layer, err := d.puller.Layer(d.ctx, d.registry.Ref.Context().Digest(d.parts[0].Digest.String()))
		if err != nil {
			return 0, err
		}
		body, err := layer.Compressed()
		if err != nil {
			return 0, err
		}
		d.body = body
		if _, err := io.CopyN(io.Discard, body, d.given); err != nil {
			return 0, cmp.Or(err, d.closeBody())
		}
	}
	if n, err = d.body.Read(buf); n > 0 || err == nil {
		return n, nil // an error comes again with the next read
	}
	if err == io.EOF { //nolint:errorlint // a bare EOF means that the whole part has come
		err = fault.New(fault.Corrupt, "a part is not the size that the manifest gives")
	}
	return 0, cmp.Or(err, d.closeBody())
}

func (d *downloader) closeBody() error {
	body := d.body
	if d.body = nil; body == nil {
		return nil
	}
	return body.Close()
}

func (d *downloader) Close() error {
	d.err = io.ErrClosedPipe
	return d.closeBody()
}
