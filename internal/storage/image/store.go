package image

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// Store is a folder of converted images. Goroutines and processes may share one.
type Store struct {
	dir, arch   string
	recipeLocks sync.Map // a recipe's key to a channel that the holder closes when it is done
}

// Open opens or makes the store in dir, for guests of arch ("" is this machine's).
func Open(dir, arch string) (*Store, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Store{dir: dir, arch: cmp.Or(arch, runtime.GOARCH)}
	if err := s.locked(s.sweep); err != nil {
		return nil, err
	}
	return s, nil
}

// Lookup finds a stored image by name, by digest or by the start of its digest.
func (s *Store) Lookup(ref string) (Image, error) {
	x, err := s.readIndex()
	if err != nil {
		return Image{}, err
	}
	image, _, err := x.find(ref)
	return image, err
}

// List returns the images, oldest first.
func (s *Store) List() ([]Image, error) {
	x, err := s.readIndex()
	if err != nil {
		return nil, err
	}
	return x.list(), nil
}

func (x *index) list() []Image {
	images := make([]Image, 0, len(x.Images))
	for digest := range x.Images {
		image, _ := x.image(digest)
		images = append(images, image)
	}
	slices.SortFunc(images, func(a, b Image) int {
		return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Digest, b.Digest))
	})
	return images
}

// Open opens a stored image for reading.
func (s *Store) Open(digest string) (*File, error) {
	image, err := s.Lookup(digest)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(s.dataPath(image.Digest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(fault.NotFound, "the data of image %s is gone: pull it again", image.Digest)
	}
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || info.Size() != image.Size {
		file.Close()
		return nil, fault.New(fault.Corrupt, "the data of image %s is damaged: pull it again", image.Digest)
	}
	return &File{image, file, file}, nil
}

// intact reports whether an image's data is there. Fetching the image again repairs it if not.
func (s *Store) intact(image Image) bool {
	info, err := os.Stat(s.dataPath(image.Digest))
	return err == nil && info.Size() == image.Size
}

// Remove drops a name, and the image with its last name. Given a digest, it drops the image and all its names.
// It refuses to drop an image for which inUse, which may be nil, is true. inUse must not call the store.
func (s *Store) Remove(ref string, inUse func(digest string) bool) error {
	return s.update(func(x *index) error {
		image, name, err := x.find(ref)
		switch {
		case err != nil:
			return err
		case name != "" && len(image.Refs) > 1:
			delete(x.Refs, name)
		case inUse != nil && inUse(image.Digest):
			return fault.New(fault.WrongState,
				"image %q is in use: first remove the sandboxes and snapshots that need it", ref)
		default:
			x.drop(image.Digest)
		}
		return nil
	})
}

// Prune removes the images for which keep is false, and returns them. keep must not call the store.
func (s *Store) Prune(keep func(Image) bool) ([]Image, error) {
	var removed []Image
	err := s.update(func(x *index) error {
		removed = slices.DeleteFunc(x.list(), keep)
		for _, image := range removed {
			x.drop(image.Digest)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return removed, nil
}

// Adopt stores an image that was converted elsewhere, unless it is here already. r holds its bytes.
// The claim is checked against them, and no name or later pull leads to the result.
func (s *Store) Adopt(ctx context.Context, claimed Image, r io.Reader) (Image, error) {
	switch {
	case !source.IsDigest(claimed.Digest),
		claimed.Size <= 0 || claimed.Size > MaxSize || claimed.Size%erofs.BlockSize != 0:
		return Image{}, fault.New(fault.Corrupt, "image %.80q has a bad digest or size", claimed.Digest)
	case claimed.Arch != s.arch:
		return Image{}, fmt.Errorf("image %s: %w", claimed.Digest, source.WrongPlatform(s.arch, "linux/"+claimed.Arch))
	}
	if image, err := s.Lookup(claimed.Digest); err == nil && s.intact(image) {
		return image, nil
	}
	image, err := s.add(ctx, claimed.Config, claimed.Digest, nil, func(w io.Writer) (int64, error) {
		return io.CopyN(w, r, claimed.Size)
	})
	if err != nil {
		return Image{}, fmt.Errorf("image %s: %w", claimed.Digest, classify(err))
	}
	return image, nil
}

// add stores what write writes, if it has the wanted digest or none is wanted. label, if given, names it.
func (s *Store) add(ctx context.Context, config Config, want string, label func(*index, string),
	write func(io.Writer) (int64, error)) (Image, error) {
	file, err := s.tempFile()
	if err != nil {
		return Image{}, err
	}
	defer discard(file)
	image := Image{Arch: s.arch, Config: config, Created: time.Now().UTC()}
	contents := sha256.New()
	image.Size, err = write(writerFunc(func(p []byte) (int, error) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		contents.Write(p)
		return file.Write(p)
	}))
	if err != nil {
		return Image{}, err
	}
	if image.Digest, err = image.digest(contents); err != nil {
		return Image{}, err
	}
	if want != "" && image.Digest != want {
		return Image{}, fault.New(fault.Corrupt, "it does not match its digest")
	}
	if err := file.Sync(); err != nil {
		return Image{}, err
	}
	err = s.update(func(x *index) error {
		if _, known := x.Images[image.Digest]; !known {
			x.Images[image.Digest] = image
		}
		if label != nil {
			label(x, image.Digest)
		}
		image, _ = x.image(image.Digest)
		return os.Rename(file.Name(), s.dataPath(image.Digest))
	})
	return image, err
}
