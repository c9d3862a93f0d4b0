package image

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"sync"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
)

// maxZstdWindow keeps conversion within its memory bound. Levels up to 20 fit, without --long.
const maxZstdWindow = 32 << 20

// layerOpener gives each layer in order, as stored.
type layerOpener func(index int) (io.Reader, error)

type converter struct {
	flattener
	recipe   recipe
	progress *reporter
	unpacked int64
	zstd     *zstd.Decoder // shared by the layers, so that there is only one window
}

// convert flattens a recipe's layers into a tree.
func convert(ctx context.Context, r recipe, open layerOpener, spool erofs.Spool,
	progress *reporter) (*erofs.Tree, error) {
	tree, err := erofs.NewTree(spool)
	if err != nil {
		return nil, err
	}
	c := &converter{flattener: flattener{tree: tree}, recipe: r, progress: progress}
	c.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true),
		zstd.WithDecoderMaxWindow(maxZstdWindow))
	if err != nil {
		return nil, err
	}
	defer c.zstd.Close()
	for i, blob := range r.layers {
		stored, err := open(i)
		if err == nil {
			err = c.convertLayer(ctx, i, stored)
		}
		if err != nil {
			return nil, fmt.Errorf("layer %d of %d: %w", i+1, len(r.layers), classify(err))
		}
		progress.report(i, Done, blob.Size)
	}
	return tree, nil
}

// classify gives a code to the errors of tar and the decompressors, which have none.
func classify(err error) error {
	switch {
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return fault.New(fault.Exhausted,
			"its zstd window is over the limit of %d MiB: compress it without --long or --ultra", maxZstdWindow>>20)
	case fault.CodeOf(err) == fault.Internal && !isFileError(err):
		return fault.New(fault.Corrupt, "it is damaged or cut short: %w", err)
	}
	return err
}

func (c *converter) convertLayer(ctx context.Context, index int, from io.Reader) error {
	blob := c.recipe.layers[index]
	storedHash := sha256.New()
	limited := &io.LimitedReader{R: cancellable(ctx, from), N: blob.Size}
	stored := bufio.NewReaderSize(io.TeeReader(c.progress.watch(index, Converting, limited), storedHash), 128<<10)
	plain, err := c.decompress(stored)
	if err != nil {
		return err
	}
	plainHash := storedHash
	if plain != stored {
		plainHash = sha256.New()
		plain = io.TeeReader(plain, plainHash)
	}
	plain = c.bounded(cancellable(ctx, plain))
	if err := c.applyLayer(ctx, plain); err != nil {
		return err
	}
	// The digests also cover whatever follows the archive's end.
	if _, err := io.Copy(io.Discard, io.MultiReader(plain, stored)); err != nil {
		return err
	}
	if limited.N > 0 {
		return io.ErrUnexpectedEOF
	}
	if blob.Digest != "" {
		if err := checkDigest(storedHash, blob.Digest); err != nil {
			return err
		}
	}
	return checkDigest(plainHash, c.recipe.diffIDs[index])
}

// decompress goes by the first bytes, because media types are often wrong and docker-archive has none.
func (c *converter) decompress(stored *bufio.Reader) (io.Reader, error) {
	start, err := stored.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(start, []byte{0x1f, 0x8b, 8}):
		return gzip.NewReader(stored)
	case bytes.Equal(start, []byte{0x28, 0xb5, 0x2f, 0xfd}),
		bytes.HasSuffix(start, []byte{0x2a, 0x4d, 0x18}) && start[0]&0xf0 == 0x50: // a skippable frame
		return c.zstd, c.zstd.Reset(stored)
	}
	return stored, nil
}

func (c *converter) bounded(r io.Reader) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		if c.unpacked > MaxSize {
			return 0, erofs.ErrTooLarge
		}
		n, err := r.Read(p)
		c.unpacked += int64(n)
		return n, err
	})
}

func checkDigest(h hash.Hash, want string) error {
	if got := fmt.Sprintf("sha256:%x", h.Sum(nil)); got != want {
		return fault.New(fault.Corrupt, "it is damaged: its digest is %s instead of %s", got, want)
	}
	return nil
}

// The stages of a layer, in order. A local image is not downloaded.
const (
	Downloading = "downloading"
	Converting  = "converting"
	Done        = "done"
)

// Progress tells how far one layer has come. Done starts again at each stage, and when a download is retried.
type Progress = types.Progress

const progressInterval = 100 * time.Millisecond

type reporter struct {
	recipe recipe
	mu     sync.Mutex // serialises notify
	notify func(Progress)
}

func (r *reporter) report(layer int, stage string, bytes int64) {
	if r.notify == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	blob := r.recipe.layers[layer]
	r.notify(Progress{ID: cmp.Or(blob.Digest, r.recipe.diffIDs[layer]), Stage: stage, Done: bytes, Total: blob.Size})
}

// watch reports what is read from a layer.
func (r *reporter) watch(layer int, stage string, from io.Reader) io.Reader {
	r.report(layer, stage, 0)
	var total int64
	last := time.Now()
	return readerFunc(func(p []byte) (int, error) {
		n, err := from.Read(p)
		total += int64(n)
		if n > 0 && (total == r.recipe.layers[layer].Size || time.Since(last) >= progressInterval) {
			r.report(layer, stage, total)
			last = time.Now()
		}
		return n, err
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func cancellable(ctx context.Context, r io.Reader) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		return r.Read(p)
	})
}
