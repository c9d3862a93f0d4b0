package image

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// Options are the caller's part in fetching an image.
type Options struct {
	// Login is for the registry. If nil, it comes from this process's Docker configuration.
	Login *Login
	// Progress, if set, is called for one layer at a time, and never after the call has returned.
	Progress func(Progress)
	// PublicOnly keeps the pull from this machine and its private networks.
	PublicOnly bool
}

// Get returns the image for ref, fetching it if need be. A registry is asked only about a name that
// the store does not know; local files are always looked at, since that is cheap.
func (s *Store) Get(ctx context.Context, ref string, o Options) (Image, error) {
	if !source.IsLocal(ref) {
		image, err := s.Lookup(ref)
		if err == nil && s.intact(image) || strings.HasPrefix(ref, "sha256:") {
			return image, err
		}
	}
	return s.Pull(ctx, ref, o)
}

// Pull is like Get, but always asks the registry what ref means now.
func (s *Store) Pull(ctx context.Context, ref string, o Options) (Image, error) {
	if source.IsLocal(ref) {
		stream, err := source.Stream(ref, s.arch)
		if err != nil {
			return Image{}, err
		}
		defer stream.Close()
		return s.Import(ctx, source.Absolute(ref), stream, o)
	}
	remote, err := Connect(ctx, ref, o.Login, o.PublicOnly)
	if err != nil {
		return Image{}, err
	}
	image, err := s.pull(ctx, remote, source.Canonical(ref), o)
	if err != nil {
		return Image{}, fmt.Errorf("image %q: %w", ref, err)
	}
	return image, nil
}

// Import stores the image in a stream from source.Stream, under name unless that is empty.
// If the image is here already, it returns without reading the layers.
func (s *Store) Import(ctx context.Context, name string, r io.Reader, o Options) (Image, error) {
	var image Image
	manifest, layers, err := source.ReadStream(r)
	if err == nil {
		image, err = s.obtain(ctx, name, manifest, o, func(*reporter) (layerOpener, func()) {
			return func(int) (io.Reader, error) { return layers, nil }, func() {}
		})
	}
	if err != nil {
		return Image{}, fmt.Errorf("image %q: %w", name, err)
	}
	return image, nil
}

// obtain converts a manifest's image unless the store has it. Only then does it call start for the layers.
func (s *Store) obtain(ctx context.Context, name string, m source.Manifest, o Options,
	start func(*reporter) (_ layerOpener, stop func())) (Image, error) {
	r, err := newRecipe(m, s.arch)
	if err != nil {
		return Image{}, err
	}
	unlock, err := s.lockRecipe(ctx, r.key)
	if err != nil {
		return Image{}, err
	}
	defer unlock()

	label := func(x *index, digest string) {
		image := x.Images[digest]
		image.StopSignal = r.stopSignal
		x.Images[digest], x.Recipes[r.key] = image, digest
		if name != "" {
			x.Refs[name] = digest
		}
	}
	if image, err := s.reuse(r, name, label); fault.CodeOf(err) != fault.NotFound {
		return image, err
	}

	spool, err := s.scratchFile()
	if err != nil {
		return Image{}, err
	}
	defer spool.Close()
	progress := &reporter{recipe: r, notify: o.Progress}
	open, stop := start(progress)
	tree, err := convert(ctx, r, open, spool, progress)
	stop()
	if err != nil {
		return Image{}, err
	}
	return s.add(ctx, r.config, "", label, tree.WriteTo)
}

// reuse returns what a recipe was converted to before. It writes only what is new.
func (s *Store) reuse(r recipe, name string, label func(*index, string)) (image Image, err error) {
	err = s.locked(func(x *index) error {
		var ok bool
		if image, ok = x.image(x.Recipes[r.key]); !ok || !s.intact(image) {
			return fault.New(fault.NotFound, "not converted yet")
		}
		if image.StopSignal == r.stopSignal && (name == "" || slices.Contains(image.Refs, name)) {
			return nil
		}
		label(x, image.Digest)
		image, _ = x.image(image.Digest)
		return s.writeIndex(x)
	})
	return image, err
}

// lockRecipe lets one caller at a time work on a recipe. The others then find it done, or, if that caller
// failed or gave up, try with their own source and login.
func (s *Store) lockRecipe(ctx context.Context, key string) (unlock func(), err error) {
	for done := make(chan struct{}); ; {
		other, locked := s.recipeLocks.LoadOrStore(key, done)
		if !locked {
			return func() {
				s.recipeLocks.Delete(key)
				close(done)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
