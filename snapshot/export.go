package snapshot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"io"

	"github.com/klauspost/compress/zstd"
)

// Export writes the whole snapshot to w, for Import into any store.
func (n *Snapshot) Export(ctx context.Context, w io.Writer) error {
	done, err := n.use()
	if err != nil {
		return err
	}
	defer done()
	header := &manifest{created: n.manifest.created, blobs: n.manifest.blobs, streams: map[string]layout{}}
	for name, l := range n.manifest.streams {
		merged := layout{size: l.size}
		for _, e := range l.extents() {
			merged.runs = append(merged.runs, run{at: e.Offset / pageSize, count: pagesIn(e.Length)})
		}
		header.streams[name] = merged
	}
	record, err := header.encode(exportMagic)
	if err != nil {
		return err
	}
	if _, err := w.Write(record); err != nil {
		return err
	}
	payload, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<20))
	if err != nil {
		return err
	}
	sum := sha256.New()
	sum.Write(record)
	if err = n.writePages(ctx, io.MultiWriter(payload, sum)); err == nil {
		_, err = payload.Write(sum.Sum(nil))
	}
	return cmp.Or(err, payload.Close())
}

func (n *Snapshot) writePages(ctx context.Context, w io.Writer) error {
	var reader pageReader
	buf := make([]byte, chunkSize)
	for _, name := range n.Streams() {
		l := n.manifest.streams[name]
		for _, r := range l.runs {
			length := l.extent(r).Length
			for skip := int64(0); skip < length; skip += chunkSize {
				if err := ctx.Err(); err != nil {
					return err
				}
				part := buf[:min(chunkSize, length-skip)]
				if err := reader.read(part, n.entry.packs[r.pack], r, skip); err != nil {
					return n.entry.readError(err)
				}
				if _, err := w.Write(part); err != nil {
					return err
				}
			}
		}
	}
	return ctx.Err()
}
