package workspace

import (
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A baseline's index has, after its version, a fingerprint and an edition. Each entry is then an offset in the
// contents, a stamp, a token, an edition and a path. A folder's has only its mode and inode, and a file's that a sync
// deleted has only an edition. Version 1 has no fingerprint, editions, tokens or folders.

// about is what a baseline knows of the last sync.
type about struct {
	fingerprint string // of the host's folder
	edition     uint64 // grows with each sync, and is 0 before the first
}

// original is what a baseline holds at a path: a file or link, or a folder with children.
type original struct {
	stamp
	offset      int64
	token       Token
	edition     uint64 // of the sync that last set it
	folderInode uint64
	children    map[string]*original

	wanted, forced, leadsToWanted bool // by the present call
}

func (o *original) child(name string) *original {
	if o.children == nil {
		o.children = map[string]*original{}
	}
	if o.children[name] == nil {
		o.children[name] = &original{}
	}
	return o.children[name]
}

// at makes the nodes that are missing on the way.
func (o *original) at(path string) *original {
	for name := range strings.SplitSeq(path, "/") {
		o = o.child(name)
	}
	return o
}

// walk visits all that is under a folder, in order.
func (o *original) walk(folder string, visit func(path string, o *original)) {
	for _, name := range slices.Sorted(maps.Keys(o.children)) {
		visit(join(folder, name), o.children[name])
		o.children[name].walk(join(folder, name), visit)
	}
}

// baseline is an index, as read.
type baseline struct {
	about
	top   *original
	ended uint64 // when the index was written
}

// readBaseline takes nil for an empty folder. If enough says so, it stops before the entries.
func readBaseline(store *os.Root, enough func(about) bool) (b baseline, err error) {
	if b.top = new(original); store == nil {
		return b, nil
	}
	file, err := store.Open(baselineIndex)
	if isMissing(err) {
		return b, fault.New(fault.NotFound, "there is no copied folder to compare with: create the sandbox with --copy")
	}
	if err != nil {
		return b, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return b, err
	}
	d := newDecoder(file, baselineFormat)
	b.about, b.ended = d.about(), uint64(info.ModTime().UnixNano())
	if d.err != nil || enough != nil && enough(b.about) {
		return b, d.err
	}
	b.top, err = d.originals()
	return b, err
}

func (d *decoder) about() about {
	if d.version == 1 {
		return about{}
	}
	return about{d.text(), d.number()}
}

func (d *decoder) originals() (*original, error) {
	top := &original{}
	for d.number() == tagEntry {
		offset, s := d.size(), stamp{d.number(), d.number(), d.number(), d.number(), d.number()}
		token, edition := Unsure, uint64(0)
		if d.version > 1 {
			token, edition = Token(d.number()), d.number()
		}
		path := d.text()
		if checkPath(path) != nil {
			d.damaged("a path is invalid")
		}
		if node := top.at(path); s.is(unix.S_IFDIR) {
			node.folderInode = s.inode
		} else {
			node.stamp, node.offset, node.token, node.edition = s, offset, token, edition
		}
	}
	return top, d.err
}

func newIndexEncoder(w io.Writer, a about) encoder {
	e := newEncoder(w, baselineFormat)
	e.text(a.fingerprint)
	e.numbers(a.edition)
	return e
}

func (e encoder) original(path string, o *original) {
	if o.folderInode != 0 {
		e.numbers(tagEntry, 0, unix.S_IFDIR, 0, o.folderInode, 0, 0, 0, 0)
		e.text(path)
	}
	if o.mode != 0 || o.edition != 0 {
		e.numbers(
			tagEntry,
			uint64(o.offset),
			o.mode,
			o.size,
			o.inode,
			o.modified,
			o.changed,
			uint64(o.token),
			o.edition,
		)
		e.text(path)
	}
}
