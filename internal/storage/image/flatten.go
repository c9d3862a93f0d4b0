package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
)

const (
	maxDepth    = 256
	maxPath     = 4096
	maxSymlinks = 40 // in one path, as in Linux

	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	xattrPrefix    = "SCHILY.xattr."
)

// flattener applies layers, lowest first, to one tree. Nothing in a layer ever names a host file.
type flattener struct {
	tree    *erofs.Tree
	layer   uint8   // counts from 1
	marks   []marks // by node
	entries int
}

type marks struct {
	touched uint8 // the last layer that made this name or anything below it
	cleared uint8 // the last layer that hid what lower layers had put in it
}

func (f *flattener) mark(n erofs.Node) *marks {
	for int(n) >= len(f.marks) {
		f.marks = append(f.marks, marks{})
	}
	return &f.marks[n]
}

func (f *flattener) applyLayer(ctx context.Context, layer io.Reader) error {
	f.layer++
	archive := tar.NewReader(layer)
	// The holes of a sparse file are read without reading the layer, so they need their own check.
	contents := cancellable(ctx, archive)
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if f.entries++; f.entries > erofs.MaxEntries {
			return fault.New(fault.Exhausted, "over the limit of %d entries", erofs.MaxEntries)
		}
		if err := f.apply(h, contents); err != nil {
			return fmt.Errorf("%.200q: %w", h.Name, err)
		}
	}
}

func (f *flattener) apply(h *tar.Header, contents io.Reader) error {
	if h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	parent, name, err := splitPath(h.Name)
	if err != nil {
		return err
	}
	if strings.HasPrefix(name, whiteoutPrefix) {
		return f.whiteout(parent, name)
	}
	dir, _, err := f.walk(parent, true)
	if err != nil {
		return err
	}
	var n erofs.Node
	if h.Typeflag == tar.TypeLink {
		n, err = f.link(dir, name, h.Linkname)
	} else {
		n, err = f.create(dir, name, h, contents)
	}
	f.mark(n).touched = f.layer
	return err
}

// splitPath roots a name in the image, so that neither a leading slash nor ".." can leave it.
func splitPath(name string) (parent, base string, err error) {
	if len(name) > maxPath {
		return "", "", fault.New(fault.Exhausted, "a path is over the limit of %d bytes", maxPath)
	}
	parent, base = path.Split(path.Clean("/" + name))
	return parent, base, nil
}

func (f *flattener) create(dir erofs.Node, name string, h *tar.Header, contents io.Reader) (erofs.Node, error) {
	attr, err := attrOf(h)
	if err != nil {
		return 0, err
	}
	switch attr.Kind {
	case erofs.Directory:
		if name == "" {
			return erofs.Root, f.tree.SetDirAttr(erofs.Root, attr)
		}
		if old, ok := f.tree.Lookup(dir, name); ok && f.tree.Kind(old) == erofs.Directory {
			return old, f.tree.SetDirAttr(old, attr)
		}
	case erofs.Symlink:
		attr.Perm, attr.Size, contents = 0o777, int64(len(h.Linkname)), strings.NewReader(h.Linkname)
	}
	return f.tree.Add(dir, name, attr, contents)
}

var kindOfType = map[byte]erofs.Kind{
	tar.TypeReg: erofs.Regular, tar.TypeCont: erofs.Regular, tar.TypeGNUSparse: erofs.Regular,
	tar.TypeDir: erofs.Directory, tar.TypeSymlink: erofs.Symlink,
	tar.TypeChar: erofs.CharDevice, tar.TypeBlock: erofs.BlockDevice, tar.TypeFifo: erofs.FIFO,
}

func attrOf(h *tar.Header) (erofs.Attr, error) {
	kind, ok := kindOfType[h.Typeflag]
	if !ok {
		return erofs.Attr{}, fault.New(fault.Invalid, "unknown type of tar entry %q", h.Typeflag)
	}
	for _, number := range []int64{int64(h.Uid), int64(h.Gid), h.Devmajor, h.Devminor} {
		if number < 0 || number > math.MaxUint32 {
			return erofs.Attr{}, fault.New(fault.Invalid, "owner or device number %d does not fit in 32 bits", number)
		}
	}
	attr := erofs.Attr{
		Kind: kind, Perm: uint16(h.Mode & 0o7777), UID: uint32(h.Uid), GID: uint32(h.Gid), ModTime: h.ModTime,
		Size: h.Size, Major: uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	for key, value := range h.PAXRecords {
		name, isXattr := strings.CutPrefix(key, xattrPrefix)
		// These describe the machine that built the image, and would steer the guest's overlay.
		if !isXattr || name == "security.selinux" || strings.HasPrefix(name, "trusted.overlay.") {
			continue
		}
		if attr.Xattrs == nil {
			attr.Xattrs = map[string]string{}
		}
		attr.Xattrs[name] = value
	}
	return attr, nil
}

func (f *flattener) link(dir erofs.Node, name, target string) (erofs.Node, error) {
	parent, base, err := splitPath(target)
	if err != nil {
		return 0, err
	}
	n, found, err := f.walk(parent, false)
	if err != nil {
		return 0, err
	}
	if found {
		n, found = f.tree.Lookup(n, base)
	}
	if !found {
		return 0, fault.New(fault.Invalid, "it is a hard link to %.200q, which is not in the image", target)
	}
	return f.tree.Link(dir, name, n)
}

func (f *flattener) whiteout(parent, name string) error {
	dir, found, err := f.walk(parent, false)
	if err != nil || !found {
		return err
	}
	if name == opaqueMarker {
		f.hideBelow(dir)
	} else if n, ok := f.tree.Lookup(dir, strings.TrimPrefix(name, whiteoutPrefix)); ok {
		f.hide(n)
	}
	return nil
}

// hide removes what lower layers put at n. A whiteout never applies to its own layer.
func (f *flattener) hide(n erofs.Node) {
	if f.mark(n).touched == f.layer {
		f.hideBelow(n)
	} else {
		f.tree.Remove(n)
	}
}

func (f *flattener) hideBelow(dir erofs.Node) {
	if f.mark(dir).cleared == f.layer {
		return
	}
	f.mark(dir).cleared = f.layer
	for n := range f.tree.Children(dir) {
		f.hide(n)
	}
}

// walk finds a directory, following symlinks as if the image were the root. With create, it makes what is missing.
func (f *flattener) walk(dirPath string, create bool) (_ erofs.Node, found bool, err error) {
	trail := append(make([]erofs.Node, 0, 32), erofs.Root)
	for symlinks := 0; dirPath != ""; {
		var name string
		name, dirPath, _ = strings.Cut(dirPath, "/")
		if name == ".." && len(trail) > 1 {
			trail = trail[:len(trail)-1]
		}
		if name == "" || name == "." || name == ".." {
			continue
		}
		dir := trail[len(trail)-1]
		n, exists := f.tree.Lookup(dir, name)
		switch {
		case exists && f.tree.Kind(n) == erofs.Symlink:
			target, err := f.tree.Readlink(n)
			if err != nil {
				return 0, false, err
			}
			if symlinks++; symlinks > maxSymlinks || len(target)+len(dirPath) > maxPath {
				return 0, false, fault.New(fault.Invalid, "its path has a loop of symlinks, or too many")
			}
			if path.IsAbs(target) {
				trail = trail[:1]
			}
			dirPath = target + "/" + dirPath
			continue
		case exists && f.tree.Kind(n) == erofs.Directory:
		case !create:
			return 0, false, nil
		case exists && f.mark(n).touched == f.layer:
			return 0, false, fault.New(fault.Invalid, "%q in its path is not a folder", name)
		default: // As in an overlay, a folder that a layer only implies still covers a lower file.
			if n, err = f.tree.Add(dir, name, erofs.Attr{Kind: erofs.Directory, Perm: 0o755}, nil); err != nil {
				return 0, false, err
			}
		}
		if trail = append(trail, n); len(trail) > maxDepth {
			return 0, false, fault.New(fault.Exhausted, "over the depth limit of %d folders", maxDepth)
		}
	}
	if create {
		for _, n := range trail {
			f.mark(n).touched = f.layer
		}
	}
	return trail[len(trail)-1], true, nil
}
