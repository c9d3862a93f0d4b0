package image

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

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
