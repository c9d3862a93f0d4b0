package sandbox

import (
	"context"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// A pull is the fetch of an image that goes on whether or not anyone waits for it.
type pull struct {
	done  chan struct{}
	image image.Image
	err   error

	mu       sync.Mutex // held while progress is told
	watchers map[*RegistryOptions]bool
}

// pullKey keeps a caller from an image that only another's login or rights could fetch.
type pullKey struct {
	ref        string
	login      Login
	publicOnly bool
}

// getImage returns a stored image, or else pulls it.
func (m *Manager) getImage(ctx context.Context, ref string, options RegistryOptions) (image.Image, error) {
	if !options.KeepPulling {
		return m.images.Get(ctx, ref, imageOptions(options))
	}
	key := pullKey{ref: ref, publicOnly: options.PublicOnly}
	if options.Login != nil {
		key.login = *options.Login
	}
	found, joined := m.pulls.LoadOrStore(key, &pull{done: make(chan struct{}), watchers: map[*RegistryOptions]bool{}})
	p := found.(*pull)
	defer p.watch(&options)()
	if !joined {
		own := imageOptions(options)
		own.Progress = p.tell
		m.calls.Go(func() {
			defer close(p.done)
			defer m.pulls.Delete(key)
			p.image, p.err = m.images.Get(m.ctx, ref, own)
		})
	}
	select {
	case <-p.done:
		return p.image, p.err
	case <-ctx.Done():
		return image.Image{}, fault.Cause(ctx)
	}
}

func (p *pull) watch(options *RegistryOptions) (leave func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watchers[options] = true
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.watchers, options)
	}
}

func (p *pull) tell(progress Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for options := range p.watchers {
		if options.Progress != nil {
			options.Progress(progress)
		}
	}
}
