package snapshot

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"hash"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Export writes the whole snapshot to w, for Import into any store.
func (n *Snapshot) Export(ctx context.Context, w io.Writer) error {
	done, err := n.use()
	if err != nil {
		return err
	}
	defer done()
	return n.export(ctx, w, exportMagic, nil, n.manifest.streams)
}

// export writes some runs of n's streams. The packs must be pinned.
func (n *Snapshot) export(ctx context.Context, w io.Writer, magic string, baseDigest []byte,
	streams map[string]layout) error {
	header := &manifest{created: n.manifest.created, blobs: n.manifest.blobs, streams: map[string]layout{}}
	for name, l := range streams {
		merged := layout{size: l.size}
		for _, e := range l.extents() {
			merged.runs = append(merged.runs, run{at: e.Offset / pageSize, count: pagesIn(e.Length)})
		}
		header.streams[name] = merged
	}
	record, err := header.encode(magic)
	if err != nil {
		return err
	}
	record = append(record, baseDigest...)
	if _, err := w.Write(record); err != nil {
		return err
	}
	payload, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<20))
	if err != nil {
		return err
	}
	sum := sha256.New()
	sum.Write(record)
	if err = n.writePages(ctx, io.MultiWriter(payload, sum), streams); err == nil {
		_, err = payload.Write(sum.Sum(nil))
	}
	return cmp.Or(err, payload.Close())
}

func (n *Snapshot) writePages(ctx context.Context, w io.Writer, streams map[string]layout) error {
	var reader pageReader
	buf := make([]byte, chunkSize)
	for _, name := range n.Streams() {
		l := streams[name]
		for _, r := range l.runs {
			length := l.extent(r).Length
			for skip := int64(0); skip < length; skip += chunkSize {
				if err := ctx.Err(); err != nil {
					return err
				}
				part := buf[:min(chunkSize, length-skip)]
				if r.pack == noPack {
					clear(part)
				} else if err := reader.read(part, n.entry.packs[r.pack], r, skip); err != nil {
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

const (
	defaultMaxImportSize = 256 << 30
	maxExportWindow      = 8 << 20
)

// ImportOptions says what Import accepts.
type ImportOptions struct {
	// MaxSize limits Info.Size. Zero means 256 GiB.
	MaxSize int64
	// Vet, if set, can refuse the snapshot before any page is read. It may change the blobs.
	// A stream's size counts its holes, so MaxSize does not limit it.
	Vet func(blobs map[string][]byte, streamSizes map[string]int64) error
	// Finish, if set, is called once all of the input has been read and found sound. It too may refuse, or change
	// blobs.
	Finish func(blobs map[string][]byte) error
	// Base is for what ExportDifference wrote. It is open in the same store, and MaxSize does not count its pages.
	Base *Snapshot
}

// Import reads what Export wrote, to the end of r, and stores it under a key that is not taken.
// It trusts nothing in r, and changes nothing unless all of it is sound.
func (s *Store) Import(ctx context.Context, key Key, r io.Reader, opts ImportOptions) (Info, error) {
	if err := s.admit(saveRequest{key: key}); err != nil {
		return Info{}, err
	}
	in := &importReader{ctx: ctx, source: r, sum: sha256.New()}
	magic := exportMagic
	if opts.Base != nil {
		if magic = differenceMagic; opts.Base.store != s {
			return Info{}, fault.New(fault.Invalid, "the base is in another store")
		}
		done, err := opts.Base.use()
		if err != nil {
			return Info{}, err
		}
		defer done()
	}
	header, err := readManifest(io.TeeReader(in, in.sum), magic)
	if err == nil && opts.Base != nil {
		err = checkBase(ctx, io.TeeReader(in, in.sum), opts.Base)
	}
	if err != nil {
		return Info{}, cmp.Or(in.err, err)
	}
	size := header.logicalSize()
	if limit := cmp.Or(opts.MaxSize, defaultMaxImportSize); size > limit {
		return Info{}, oversized("it holds %d bytes, and the limit is %d", size, limit)
	}
	contents := Contents{Blobs: header.blobs, Streams: map[string]cow.Sparse{}}
	sizes := map[string]int64{}
	for name, l := range header.streams {
		contents.Streams[name], sizes[name] = importedStream{l, in}, l.size
	}
	if opts.Vet != nil {
		if err := opts.Vet(contents.Blobs, sizes); err != nil {
			return Info{}, err
		}
	}
	if err := contents.check(); err != nil {
		return Info{}, err
	}
	// No honest encoder grows its input this much; empty frames could otherwise go on for ever.
	in.compressed = &io.LimitedReader{R: bufio.NewReaderSize(in, chunkSize), N: size + size/16 + 1<<20}
	in.payload, err = zstd.NewReader(in.compressed, zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderMaxWindow(maxExportWindow), zstd.WithDecoderMaxMemory(maxExportWindow))
	if err != nil {
		return Info{}, err
	}
	defer in.payload.Close()
	verify := func() error {
		if err := in.verify(); err != nil || opts.Finish == nil {
			return err
		}
		return cmp.Or(opts.Finish(contents.Blobs), contents.check())
	}
	// An import may wait on a network, so it does not take the lock and hold up saves.
	return s.save(ctx, saveRequest{
		key: key, contents: contents, created: header.created, verify: verify, base: opts.Base, changed: header.streams,
	})
}

// importReader reads an export, and remembers why the caller's reader failed, so that this is not blamed on the data.
type importReader struct {
	ctx    context.Context
	source io.Reader
	err    error

	compressed *io.LimitedReader
	payload    *zstd.Decoder
	sum        hash.Hash
}

func (in *importReader) Read(buf []byte) (int, error) {
	if in.err = cmp.Or(in.err, in.ctx.Err()); in.err != nil {
		return 0, in.err
	}
	n, err := in.source.Read(buf)
	if err != io.EOF {
		in.err = truncatedAtEOF(err)
	}
	return n, err
}

func (in *importReader) explain(err error) error {
	switch {
	case in.err != nil:
		return in.err
	case in.compressed.N <= 0:
		return corrupt("it is far longer than its description says")
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errTruncated
	}
	return corrupt("%w", err)
}

// verify checks what follows the last page.
func (in *importReader) verify() error {
	rest, err := io.ReadAll(io.LimitReader(in.payload, hashSize+1))
	switch {
	case err != nil || in.err != nil || in.compressed.N <= 0:
		return in.explain(err)
	case len(rest) < hashSize:
		return errTruncated
	case len(rest) > hashSize:
		return corrupt("it holds more than its description says")
	case !bytes.Equal(rest, in.sum.Sum(nil)):
		return corrupt("its pages fail their checksum")
	}
	return nil
}

// importedStream relies on save reading streams by name, and extents in order: that is the order of an export.
type importedStream struct {
	layout
	in *importReader
}

func (s importedStream) ReadAt(buf []byte, _ int64) (int, error) {
	if _, err := io.ReadFull(s.in.payload, buf); err != nil {
		return 0, s.in.explain(err)
	}
	return s.in.sum.Write(buf)
}
