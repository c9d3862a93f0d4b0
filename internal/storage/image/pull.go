package image

import (
	"context"
	"io"
	"os"
	"sync"

	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

const parallelDownloads = 3

// download is one pull from a registry.
type download struct {
	ctx    context.Context
	remote *Remote
	puller *remote.Puller
}

func (s *Store) pull(ctx context.Context, from *Remote, name string, o Options) (Image, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	puller, top, err := from.Open(ctx)
	if err != nil {
		return Image{}, err
	}
	d := &download{ctx: ctx, remote: from, puller: puller}
	manifest, err := source.Resolve(top, s.arch, d.fetchManifest, d.fetchConfig)
	if err != nil {
		return Image{}, err
	}
	return s.obtain(ctx, name, manifest, o, func(progress *reporter) (layerOpener, func()) {
		return d.startLayers(s, manifest.Layers, progress)
	})
}

func (d *download) fetchManifest(blob source.Blob) (data []byte, err error) {
	err = d.remote.Retry(d.ctx, func() error {
		data, err = getManifest(d.ctx, d.puller, d.remote.Ref.Context().Digest(blob.Digest))
		return err
	})
	return data, err
}

func (d *download) fetchConfig(blob source.Blob) (data []byte, err error) {
	err = d.remote.Retry(d.ctx, func() error {
		return d.readBlob(d.ctx, blob, func(r io.Reader) error {
			data, err = io.ReadAll(r)
			return err
		})
	})
	return data, err
}

// readBlob hands over a reader that fails at its end if the digest is wrong. It asks only the registry,
// whatever other addresses the manifest gives.
func (d *download) readBlob(ctx context.Context, blob source.Blob, use func(io.Reader) error) error {
	layer, err := d.puller.Layer(ctx, d.remote.Ref.Context().Digest(blob.Digest))
	if err != nil {
		return err
	}
	body, err := layer.Compressed()
	if err != nil {
		return err
	}
	defer body.Close()
	limited := &io.LimitedReader{R: body, N: blob.Size + 1}
	if err := use(limited); err != nil {
		return err
	}
	if limited.N != 1 {
		return fault.New(fault.Corrupt, "the size does not match the manifest")
	}
	return nil
}

type layerFile struct {
	done chan struct{} // closed once file and err are set
	file *os.File
	err  error
}

// startLayers downloads layers in order, a few at a time, while the earlier ones are converted.
// They go to files, so that a broken download can be tried again.
func (d *download) startLayers(s *Store, blobs []source.Blob, progress *reporter) (layerOpener, func()) {
	ctx, cancel := context.WithCancel(d.ctx)
	layers := make([]layerFile, len(blobs))
	queue := make(chan int, len(blobs))
	for i := range layers {
		layers[i].done = make(chan struct{})
		queue <- i
	}
	close(queue)
	var workers sync.WaitGroup
	for range parallelDownloads {
		workers.Go(func() {
			for i := range queue {
				l := &layers[i]
				if l.file, l.err = s.scratchFile(); l.err == nil {
					l.err = d.remote.Retry(ctx, func() error {
						return d.readBlob(ctx, blobs[i], func(r io.Reader) error {
							_, err := io.Copy(io.NewOffsetWriter(l.file, 0), progress.watch(i, Downloading, r))
							return err
						})
					})
				}
				close(l.done)
			}
		})
	}
	open := func(i int) (io.Reader, error) {
		if i > 0 {
			layers[i-1].file.Close()
		}
		<-layers[i].done
		return layers[i].file, layers[i].err
	}
	return open, func() {
		cancel()
		workers.Wait()
		for _, l := range layers {
			l.file.Close()
		}
	}
}
