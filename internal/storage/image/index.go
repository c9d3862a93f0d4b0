package image

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

const (
	indexVersion = 1
	indexName    = "index.json"
	lockName     = "lock"
	dataSuffix   = ".erofs"
	tempPrefix   = "tmp-"

	minDigestPrefix = 12
)

// index is all of a store's metadata. It is replaced whole, so readers need no lock.
type index struct {
	Version int               `json:"version"`
	Images  map[string]Image  `json:"images"`  // by digest, without Refs
	Refs    map[string]string `json:"refs"`    // name to digest
	Recipes map[string]string `json:"recipes"` // recipe key to digest
}

func (s *Store) dataPath(digest string) string {
	return filepath.Join(s.dir, strings.TrimPrefix(digest, "sha256:")+dataSuffix)
}

func (s *Store) readIndex() (*index, error) {
	name := filepath.Join(s.dir, indexName)
	x := &index{indexVersion, map[string]Image{}, map[string]string{}, map[string]string{}}
	data, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		return x, nil
	}
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(data, x)
	if x.Version > indexVersion {
		return nil, fault.New(fault.Incompatible,
			"the image store %s has version %d, and this kosa8 reads version %d: upgrade kosa8",
			s.dir, x.Version, indexVersion)
	}
	if err != nil || !x.valid() {
		return nil, fault.New(fault.Corrupt, "%s is damaged: remove its folder and pull the images again", name)
	}
	return x, nil
}

func (x *index) valid() bool {
	for digest, image := range x.Images {
		if digest != image.Digest || !source.IsDigest(digest) {
			return false
		}
	}
	return x.Images != nil && x.Refs != nil && x.Recipes != nil
}

// locked runs f with the index, while no other goroutine or process can change the store.
func (s *Store) locked(f func(*index) error) error {
	lock, err := lockfile.Acquire(filepath.Join(s.dir, lockName))
	if err != nil {
		return err
	}
	defer lock.Close()
	x, err := s.readIndex()
	if err != nil {
		return err
	}
	return f(x)
}

// update changes the index. Data is in place before the index names it, and goes only after the index drops it.
func (s *Store) update(change func(*index) error) error {
	return s.locked(func(x *index) error {
		if err := change(x); err != nil {
			return err
		}
		if err := s.writeIndex(x); err != nil {
			return err
		}
		return s.sweep(x)
	})
}

func (s *Store) writeIndex(x *index) error {
	data, err := json.Marshal(x)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(s.dir, indexName), data)
}

// sweep removes data that the index does not name, and the temporary files of processes that died.
func (s *Store) sweep(x *index) error {
	if err := atomicfile.Clean(s.dir); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		name := filepath.Join(s.dir, entry.Name())
		hex, isData := strings.CutSuffix(entry.Name(), dataSuffix)
		_, listed := x.Images["sha256:"+hex]
		unlisted := isData && !listed && source.IsDigest("sha256:"+hex)
		if unlisted || strings.HasPrefix(entry.Name(), tempPrefix) && abandoned(name) {
			if failure := os.Remove(name); !errors.Is(failure, fs.ErrNotExist) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}

func abandoned(name string) bool {
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	return lockfile.TryLockFile(file) == nil
}

// tempFile makes a file that sweep leaves alone for as long as it is open.
func (s *Store) tempFile() (file *os.File, err error) {
	err = s.locked(func(*index) error {
		if file, err = os.CreateTemp(s.dir, tempPrefix); err != nil {
			return err
		}
		if err = lockfile.LockFile(file); err != nil {
			discard(file)
		}
		return err
	})
	return file, err
}

// scratchFile makes a file with no name, which goes when it is closed.
func (s *Store) scratchFile() (*os.File, error) {
	file, err := os.CreateTemp(s.dir, tempPrefix)
	if err == nil {
		os.Remove(file.Name())
	}
	return file, err
}

func discard(file *os.File) {
	os.Remove(file.Name())
	file.Close()
}

func isFileError(err error) bool {
	_, ok := errors.AsType[*fs.PathError](err)
	return ok
}

// image returns a stored image with its names.
func (x *index) image(digest string) (Image, bool) {
	image, ok := x.Images[digest]
	for ref, target := range x.Refs {
		if target == digest {
			image.Refs = append(image.Refs, ref)
		}
	}
	slices.Sort(image.Refs)
	return image, ok
}

// find takes a name, a digest or the start of one. It also returns the name that matched, if one did.
func (x *index) find(ref string) (_ Image, name string, _ error) {
	for _, name := range []string{ref, source.Canonical(ref)} {
		if image, ok := x.image(x.Refs[name]); ok {
			return image, name, nil
		}
	}
	var matches []string
	if prefix := strings.TrimPrefix(ref, "sha256:"); len(prefix) >= minDigestPrefix {
		for digest := range x.Images {
			if strings.HasPrefix(digest, "sha256:"+prefix) {
				matches = append(matches, digest)
			}
		}
	}
	switch len(matches) {
	case 0:
		return Image{}, "", fault.New(fault.NotFound, "image %q is not in the store: see kosa8 image ls", ref)
	case 1:
		image, _ := x.image(matches[0])
		return image, "", nil
	}
	return Image{}, "", fault.New(fault.Invalid,
		"%q starts the digests of %d images: give more of it", ref, len(matches))
}

func (x *index) drop(digest string) {
	delete(x.Images, digest)
	for _, names := range []map[string]string{x.Refs, x.Recipes} {
		maps.DeleteFunc(names, func(_, target string) bool { return target == digest })
	}
}
