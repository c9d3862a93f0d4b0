package image

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"
)

// Stage is what is being done to a layer.
type Stage string

// The stages, in order. A local image is not downloaded.
const (
	Downloading Stage = "downloading"
	Converting  Stage = "converting"
	Done        Stage = "done"
)

// Progress tells how far one layer has come. Bytes starts again at each stage, and when a download is retried.
type Progress struct {
	Layer string `json:"layer"` // its digest
	Index int    `json:"index"` // from 0
	Count int    `json:"count"`
	Stage Stage  `json:"stage"`
	Bytes int64  `json:"bytes"`
	Total int64  `json:"total"`
}

const progressInterval = 100 * time.Millisecond

type reporter struct {
	recipe recipe
	mu     sync.Mutex // serialises notify
	notify func(Progress)
}

func (r *reporter) report(layer int, stage Stage, bytes int64) {
	if r.notify == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	blob := r.recipe.layers[layer]
	r.notify(Progress{cmp.Or(blob.Digest, r.recipe.diffIDs[layer]), layer, len(r.recipe.layers), stage, bytes, blob.Size})
}

// watch reports what is read from a layer.
func (r *reporter) watch(layer int, stage Stage, from io.Reader) io.Reader {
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
