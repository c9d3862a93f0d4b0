package filemem

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// Where a file cannot be made without a name, it has one like this until it is open.
	namePrefix = "kosa8-memory-"
	// A merge that takes at least this many bytes from one layer starts from a clone of it.
	cloneAbove = 1 << 20
)

// folder makes the files of layers. Tests replace its functions.
type folder struct {
	path string
	// inRAM means that a hole takes up space as soon as it is read, as on tmpfs.
	inRAM bool
	// fillsHoles means that a write may take the space of the holes round it too, as on APFS.
	fillsHoles bool
	create     func(dir string) (*os.File, error)
	clone      func(dir string, from *os.File) (*os.File, error)
	swept      sync.Once
}

func openFolder(path string) (*folder, error) {
	path, err := filepath.Abs(cmp.Or(path, os.TempDir()))
	if err == nil {
		_, err = os.Stat(path + "/.")
	}
	if err != nil {
		return nil, fault.New(fault.Invalid, "the folder for memory files is unusable: %w", err)
	}
	return &folder{
		path: path, inRAM: isInRAM(path), fillsHoles: diskroom.FillsHoles, create: createNameless, clone: cloneNameless,
	}, nil
}

// sweep removes files whose maker was killed. One that lives was about to remove its own.
func (f *folder) sweep() {
	entries, _ := os.ReadDir(f.path) // what is missed is empty, or a clone
	for _, entry := range entries {
		suffix, ours := strings.CutPrefix(entry.Name(), namePrefix)
		if ours && len(suffix) == len(rand.Text()) && entry.Type().IsRegular() {
			_ = os.Remove(filepath.Join(f.path, entry.Name()))
		}
	}
}

func tempName(dir string) string { return filepath.Join(dir, namePrefix+rand.Text()) }

func openAndRemove(path string, flags int) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|flags, 0o600)
	_ = os.Remove(path) // another process's sweep may have been first
	return file, err
}

// extend returns, retained, the image that results from a change.
func (i *image) extend(c change, dir *folder) (*image, error) {
	fresh := new(layer)
	next := newImage(i.geometry, i.plan(c, fresh, !dir.inRAM), c.data)
	if slices.Contains(next.layers, fresh) {
		if err := i.write(fresh, next, c, dir); err != nil {
			if fresh.file != nil {
				fresh.file.Close()
			}
			if fault.CodeOf(err) == fault.Exhausted {
				err = fault.New(fault.Exhausted, "%w; free some space there, or close other machines", err)
			}
			return nil, fmt.Errorf("store the changed memory in %s: %w", dir.path, err)
		}
		fresh.holders.Store(1)
		defer fresh.release()
	}
	next.retain()
	return next, nil
}

// write makes the fresh layer's file.
func (i *image) write(fresh *layer, next *image, c change, dir *folder) (err error) {
	dir.swept.Do(dir.sweep)
	mapped := i.empty()
	for _, r := range next.runs {
		if r.layer == fresh {
			mapped.add(r.span)
		}
	}
	fresh.stored = mapped.and(c.data)
	written, copied := fresh.stored.and(c.written), fresh.stored.without(c.written)
	if fresh.file = i.startFromClone(copied, fresh.stored, dir); fresh.file == nil {
		if fresh.file, err = dir.create(dir.path); err != nil {
			return err
		}
		// APFS keeps holes only in a file that has its full length.
		if err := fresh.file.Truncate(i.size); err != nil {
			return err
		}
	}
	if dir.inRAM {
		// Otherwise a full folder would fail a guest's page fault instead of this fork.
		fresh.stored = mapped
		for s := range mapped.spans(i.all()) {
			if err := allocate(fresh.file, i.extent(s)); err != nil {
				return err
			}
		}
	}
	if err = i.copyPages(fresh.file, copied); err == nil && written.count(i.all()) > 0 {
		err = c.store(fresh.file, written)
	}
	if err == nil && dir.fillsHoles {
		i.punchHoles(fresh)
	}
	return err
}

// punchHoles only saves space, so it may fail.
func (i *image) punchHoles(l *layer) {
	all := i.empty()
	all.add(i.all())
	for s := range all.without(l.stored).spans(i.all()) {
		_ = punch(l.file, i.extent(s))
	}
}

// startFromClone clones the layer that has the most of copied, and takes its pages out of copied.
// It returns nil if that would save little, or if the file system cannot.
func (i *image) startFromClone(copied, wanted Pages, dir *folder) *os.File {
	shares := map[*layer]int{}
	var best *layer
	for _, r := range i.runs {
		if shares[r.layer] += copied.count(r.span); shares[r.layer] > shares[best] {
			best = r.layer
		}
	}
	// A clone has its own page cache, which is cold, so it must at least be a true merge.
	if int64(shares[best])*i.pageSize < cloneAbove || shares[best] < best.stored.count(i.all())/2 {
		return nil
	}
	file, err := dir.clone(dir.path, best.file)
	if err != nil {
		return nil
	}
	for s := range best.stored.without(wanted).spans(i.all()) {
		if punch(file, i.extent(s)) != nil {
			file.Close()
			return nil
		}
	}
	for _, r := range i.runs {
		if r.layer == best {
			copied.remove(r.span)
		}
	}
	return file
}

func (i *image) copyPages(to *os.File, pages Pages) error {
	const chunk = 256 << 10
	var buffer []byte
	for s := range pages.spans(i.all()) {
		e := i.extent(s)
		for done := int64(0); done < e.Length; done += chunk {
			n := int(min(chunk, e.Length-done))
			buffer = slices.Grow(buffer[:0], n)[:n]
			if err := i.read(buffer, e.Offset+done); err != nil {
				return err
			}
			if _, err := to.WriteAt(buffer, e.Offset+done); err != nil {
				return err
			}
		}
	}
	return nil
}
