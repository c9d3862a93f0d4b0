package source

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	maxArchiveEntries = 20_000
	maxArchiveName    = 1024
	maxArchiveLinks   = 8
)

// files is a folder or an archive. No name or link leads out of it. What it opens lasts until Close.
type files interface {
	open(name string) (*io.SectionReader, error)
	io.Closer
}

type folder struct {
	root   *os.Root
	opened []*os.File
}

func openFolder(dir string) (files, error) {
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return nil, errors.New("it is not a folder; for an archive, use oci-archive:FILE")
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	return &folder{root: root}, nil
}

func (f *folder) open(name string) (*io.SectionReader, error) {
	// Without O_NONBLOCK, a FIFO in the folder would hang here.
	file, err := f.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	f.opened = append(f.opened, file)
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%q is not a regular file", name)
	}
	return io.NewSectionReader(file, 0, info.Size()), nil
}

func (f *folder) Close() error {
	for _, file := range f.opened {
		file.Close()
	}
	return f.root.Close()
}

type member struct {
	offset, size int64
	link         string
}

type archive struct {
	*os.File
	members map[string]member
}

func openArchive(name string) (files, error) {
	file, err := openSeekable(name)
	if err != nil {
		return nil, err
	}
	a := &archive{file, map[string]member{}}
	if err := a.scan(); err != nil {
		file.Close()
		return nil, err
	}
	return a, nil
}

// openSeekable opens an archive, unpacking it to a nameless file if it is gzipped.
func openSeekable(name string) (*os.File, error) {
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file; for a folder, use oci:DIR")
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	unzipped, notGzip := gzip.NewReader(io.NewSectionReader(file, 0, MaxSize))
	if notGzip == nil {
		defer file.Close()
		return spill(unzipped)
	}
	return file, nil
}

func spill(r io.Reader) (*os.File, error) {
	file, err := os.CreateTemp("", "kosa8-image-")
	if err != nil {
		return nil, err
	}
	os.Remove(file.Name())
	if _, err = io.Copy(file, io.LimitReader(r, MaxSize)); err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("unpacking it: %w", err)
	}
	return file, nil
}

func (a *archive) scan() error {
	r := tar.NewReader(a.File)
	for range maxArchiveEntries {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fault.New(fault.Corrupt, "it is not a whole tar archive: %w", err)
		}
		if len(h.Name)+len(h.Linkname) > maxArchiveName {
			continue
		}
		name := path.Join("/", h.Name)
		switch h.Typeflag {
		case tar.TypeReg:
			offset, err := a.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			a.members[name] = member{offset: offset, size: h.Size}
		case tar.TypeSymlink: // docker save stores a repeated layer as a link
			a.members[name] = member{link: path.Join(path.Dir(name), h.Linkname)}
		case tar.TypeLink:
			a.members[name] = member{link: path.Join("/", h.Linkname)}
		}
	}
	return fault.New(fault.Exhausted,
		"the archive is over the limit of %d members; is it a root file system rather than an image?",
		maxArchiveEntries)
}

func (a *archive) open(name string) (*io.SectionReader, error) {
	m := member{link: path.Join("/", name)}
	for range maxArchiveLinks {
		var found bool
		if m, found = a.members[m.link]; !found {
			break
		}
		if m.link == "" {
			return io.NewSectionReader(a.File, m.offset, m.size), nil
		}
	}
	return nil, fmt.Errorf("%.200q in the archive: %w", name, fs.ErrNotExist)
}
