package sandbox

import (
	"context"
	"io"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
)

// builtinRef names the image in the guest bundle.
const builtinRef = "builtin"

func imageOptions(o RegistryOptions) image.Options {
	return image.Options{Login: (*image.Login)(o.Login), Progress: o.Progress, PublicOnly: o.PublicOnly}
}

func describeImage(img image.Image, err error) (Image, error) {
	return Image{Refs: append([]string{}, img.Refs...), Digest: img.Digest, Size: img.Size, Created: img.Created}, err
}

func shownName(img image.Image) string {
	if len(img.Refs) > 0 {
		return img.Refs[0]
	}
	return img.Digest
}

// PullImage fetches and converts an image. Unlike Create, it asks the registry even about a tag that it knows.
func (m *Manager) PullImage(ctx context.Context, ref string, options RegistryOptions) (Image, error) {
	return describeImage(within(ctx, m, func(ctx context.Context) (image.Image, error) {
		if ref == builtinRef {
			return m.builtinImage(ctx)
		}
		return m.images.Pull(ctx, ref, imageOptions(options))
	}))
}

// ImportImage stores an image from files that only a client of the daemon can see, in the stream that such a client
// sends, and records ref as its name. It stops reading early if it has the image.
func (m *Manager) ImportImage(ctx context.Context, ref string, stream io.Reader,
	options RegistryOptions) (Image, error) {
	return describeImage(within(ctx, m, func(ctx context.Context) (image.Image, error) {
		return m.images.Import(ctx, ref, stream, imageOptions(options))
	}))
}

// Images lists the stored images.
func (m *Manager) Images() ([]Image, error) {
	stored, err := m.images.List()
	list := make([]Image, len(stored))
	for i, img := range stored {
		list[i], _ = describeImage(img, nil)
	}
	return list, err
}

// RemoveImage drops a name, and the image with its last name. It refuses while a sandbox uses the image.
func (m *Manager) RemoveImage(ref string) error {
	return m.do(context.Background(), func(context.Context) error {
		img, err := m.images.Lookup(ref)
		if err != nil {
			return err
		}
		m.templates.Drop(func(key templateKey) bool { return key.image == img.Digest })
		m.cleanups.Wait()
		if err := m.images.Remove(ref, m.imagePool.InUse); err != nil {
			return err
		}
		m.logErr("close an image", m.imagePool.CloseUnused(img.Digest))
		return nil
	})
}

// fetched is an image that cannot be removed until it is unpinned.
type fetched struct {
	image.Image
	shown string
	unpin func()
}

func (m *Manager) fetch(ctx context.Context, ref string, options RegistryOptions) (f fetched, err error) {
	if ref == "" || ref == builtinRef {
		f.Image, err = m.builtinImage(ctx)
		ref = builtinRef
	} else {
		f.Image, err = m.getImage(ctx, ref, options)
	}
	if err != nil {
		return fetched{}, err
	}
	f.shown, f.unpin = ref, m.imagePool.Pin(f.Digest)
	if strings.HasPrefix(ref, "sha256:") {
		f.shown = shownName(f.Image)
	}
	return f, nil
}

// builtinImage reads the bundle's image once per Manager, since the bundle may have been upgraded.
func (m *Manager) builtinImage(ctx context.Context) (image.Image, error) {
	if digest, _ := m.builtin.Load().(string); digest != "" {
		if img, err := m.images.Lookup(digest); fault.CodeOf(err) != fault.NotFound {
			return img, err
		}
	}
	b, err := m.findBundle()
	if err != nil {
		return image.Image{}, err
	}
	stream, err := source.Stream("oci-archive:"+b.BuiltinImage(), "")
	if err != nil {
		return image.Image{}, err
	}
	defer stream.Close()
	img, err := m.images.Import(ctx, builtinRef, stream, image.Options{})
	m.builtin.Store(img.Digest)
	return img, err
}

// imageRecorded reports whether any sandbox or checkpoint can see an image.
func (m *Manager) imageRecorded(digest string) bool {
	sees := func(c history.Record) bool { return slices.Contains(c.Slots, digest) }
	return slices.ContainsFunc(m.sandboxes.All(), func(s *sandbox) bool {
		return slices.Contains(s.record().Slots, digest) || slices.ContainsFunc(s.checkpoints.Records(), sees)
	})
}
