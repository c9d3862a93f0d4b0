package erofs

import (
	"bufio"
	"bytes"
	"io"
	"iter"
	"slices"
)

// file is an inode as spooled, with the size of its contents.
type file struct {
	inode  inode
	record int64
	size   int64
}

func (f *file) headSize() int64 { return inodeSize + f.inode.xattrSize() }
func (f *file) dataAt() int64   { return f.record + f.headSize() }

// tailSize is how much of the contents' end is kept beside the inode, where it must not cross a block.
func (f *file) tailSize() int64 {
	if tail := f.size % BlockSize; f.headSize()+tail <= BlockSize {
		return tail
	}
	return 0
}

func (f *file) blocks() int64 { return roundUp(f.size-f.tailSize(), BlockSize) / BlockSize }

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func (t *Tree) load(n Node) (file, error) {
	f := file{record: t.at(n).record}
	_, err := t.spool.ReadAt(f.inode[:], f.record)
	f.size = f.inode.size()
	return f, err
}

// writer lays out a tree as the superblock, all inodes with their tails, and then all whole blocks.
// Inodes are in breadth-first order, so those of one directory are read together.
type writer struct {
	*Tree
	out        *bufio.Writer
	offset     int64
	order      []Node
	firstData  int64 // block number
	dataBlocks int64
	dirents    []dirent
	dirBlock   []byte
}

// WriteTo writes the file system, front to back. It consumes the tree.
func (t *Tree) WriteTo(out io.Writer) (int64, error) {
	w := &writer{Tree: t, out: bufio.NewWriterSize(struct{ io.Writer }{out}, 256<<10)}
	for _, step := range []func() error{t.buffer.Flush, w.plan, w.writeInodes, w.writeBlocks, w.out.Flush} {
		if err := step(); err != nil {
			return 0, err
		}
	}
	return w.offset, nil
}

// plan sorts each directory, counts links and gives each file its place.
func (w *writer) plan() error {
	w.order = append(make([]Node, 0, w.count), Root)
	offset := int64(BlockSize)
	for i := 0; i < len(w.order); i++ {
		n := w.order[i]
		if w.Kind(n) == Directory {
			w.enqueueChildren(n)
		}
		f, err := w.measure(n)
		if err != nil {
			return err
		}
		size := f.headSize() + f.tailSize()
		if offset%BlockSize+size > BlockSize {
			offset = roundUp(offset, BlockSize)
		}
		w.at(n).nid = uint32(offset / slotSize)
		offset = roundUp(offset+size, slotSize)
		w.dataBlocks += f.blocks()
	}
	w.firstData = roundUp(offset, BlockSize) / BlockSize
	if w.firstData+w.dataBlocks > MaxSize/BlockSize {
		return ErrTooLarge
	}
	return nil
}

func (w *writer) enqueueChildren(dir Node) {
	// The unused end of order has room for them, since each name is listed at most once.
	children := slices.AppendSeq(w.order[len(w.order):], w.Children(dir))
	slices.SortFunc(children, func(a, b Node) int { return bytes.Compare(w.nameOf(a), w.nameOf(b)) })
	w.at(dir).links = 2
	link := &w.at(dir).child
	for _, n := range children {
		*link, link = n, &w.at(n).sibling
		if w.Kind(n) == Directory {
			w.at(dir).links++
		}
		file := w.at(n).file
		if w.at(file).links++; w.at(file).links == 1 {
			w.order = append(w.order, file)
		}
	}
	*link = Root
}

func (w *writer) measure(n Node) (file, error) {
	f, err := w.load(n)
	if w.Kind(n) == Directory {
		for block := range w.dirBlocks(n) {
			f.size = roundUp(f.size, BlockSize) + int64(len(block))
		}
	}
	return f, err
}

// entries yields a sorted directory with "." and ".." in their places, since Linux bisects it.
func (w *writer) entries(dir Node) iter.Seq[dirent] {
	return func(yield func(dirent) bool) {
		dots := []dirent{{[]byte("."), w.at(dir).nid, Directory}, {[]byte(".."), w.at(w.at(dir).parent).nid, Directory}}
		for n := w.at(dir).child; n != Root || len(dots) > 0; {
			var next dirent
			if len(dots) > 0 && (n == Root || bytes.Compare(dots[0].name, w.nameOf(n)) < 0) {
				next, dots = dots[0], dots[1:]
			} else {
				next, n = dirent{w.nameOf(n), w.at(w.at(n).file).nid, w.Kind(n)}, w.at(n).sibling
			}
			if !yield(next) {
				return
			}
		}
	}
}

// dirBlocks yields a directory's blocks, unpadded. Each is valid until the next.
func (w *writer) dirBlocks(dir Node) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		used := 0
		flush := func() bool {
			w.dirBlock = appendDirBlock(w.dirBlock[:0], w.dirents)
			w.dirents, used = w.dirents[:0], 0
			return yield(w.dirBlock)
		}
		for e := range w.entries(dir) {
			if used+direntSize+len(e.name) > BlockSize && !flush() {
				return
			}
			w.dirents = append(w.dirents, e)
			used += direntSize + len(e.name)
		}
		flush()
	}
}

func (w *writer) writeInodes() error {
	w.write(firstBlock(uint16(w.at(Root).nid), len(w.order), w.firstData+w.dataBlocks))
	nextBlock := w.firstData
	for i, n := range w.order {
		f, err := w.measure(n)
		if err != nil {
			return err
		}
		if f.tailSize() > 0 {
			le.PutUint16(f.inode[0:], formatExtended|formatInlineTail)
		}
		le.PutUint64(f.inode[8:], uint64(f.size))
		if f.blocks() > 0 {
			le.PutUint32(f.inode[16:], uint32(nextBlock))
			nextBlock += f.blocks()
		}
		le.PutUint32(f.inode[20:], uint32(i+1))
		le.PutUint32(f.inode[44:], w.at(n).links)

		w.padTo(int64(w.at(n).nid) * slotSize)
		w.write(f.inode[:])
		if err := w.copy(f.record+inodeSize, f.inode.xattrSize()); err != nil {
			return err
		}
		if err := w.writeContents(n, f, f.size-f.tailSize(), f.size); err != nil {
			return err
		}
	}
	w.padTo(w.firstData * BlockSize)
	return nil
}

func (w *writer) writeBlocks() error {
	for _, n := range w.order {
		f, err := w.measure(n)
		if err != nil {
			return err
		}
		if err := w.writeContents(n, f, 0, f.size-f.tailSize()); err != nil {
			return err
		}
		w.padTo(roundUp(w.offset, BlockSize))
	}
	return nil
}

// writeContents writes the part of a file from start, a multiple of BlockSize, to end.
func (w *writer) writeContents(n Node, f file, start, end int64) error {
	if w.Kind(n) != Directory {
		return w.copy(f.dataAt()+start, end-start)
	}
	base, position := w.offset-start, int64(0)
	for block := range w.dirBlocks(n) {
		if start <= position && position < end {
			w.padTo(base + position)
			w.write(block)
		}
		position += BlockSize
	}
	return nil
}

// write leaves its error in the buffer, where the next copy or the flush finds it.
func (w *writer) write(p []byte) {
	_, _ = w.out.Write(p)
	w.offset += int64(len(p))
}

var zeros [BlockSize]byte

func (w *writer) padTo(offset int64) { w.write(zeros[:offset-w.offset]) }

func (w *writer) copy(from, size int64) error {
	if size == 0 {
		return nil
	}
	w.offset += size
	_, err := io.CopyN(w.out, io.NewSectionReader(w.spool, from, size), size)
	return err
}
