// Package ext4 writes an empty ext4 file system, so that a guest needs no mkfs. It holds no locks.
//
// It writes only what is not zero. Field offsets and flags are those of the kernel's
// fs/ext4/ext4.h and include/linux/jbd2.h.
package ext4

import (
	"crypto/rand"
	"fmt"
	"io"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The sizes that Format accepts.
const (
	MinSize = 64 << 20
	MaxSize = 1 << 40
)

const (
	blockSize      = 4096
	groupBlocks    = 8 * blockSize // one bitmap's worth
	inodeSize      = 256
	inodesPerBlock = blockSize / inodeSize
	blocksPerInode = 2 // package trees have many small files
	descriptorSize = 32

	rootInode      = 2
	journalInode   = 8
	lostFoundInode = 11 // the first that is not reserved, and the last in use
)

// A layout places all metadata in one run at the start, which flex_bg allows, so that most
// groups hold nothing and need no bitmap. There is no backup superblock, for the same reason.
type layout struct {
	blocks, groups, groupInodes, journalBlocks uint32

	// First blocks, in order. The superblock is in block 0, and the group descriptors follow it.
	blockBitmaps, inodeBitmaps, root, lostFound, journal, inodeTables, firstFree uint32

	uuid, hashSeed [16]byte
	now            uint32
}

func newLayout(size int64) *layout {
	l := &layout{blocks: uint32(size / blockSize), now: uint32(time.Now().Unix())}
	l.groups = divideUp(l.blocks, groupBlocks)
	tableBlocks := divideUp(l.blocks/blocksPerInode/l.groups, inodesPerBlock)
	l.groupInodes = tableBlocks * inodesPerBlock
	l.journalBlocks = min(max(l.blocks/64, 1024), 16384)

	l.blockBitmaps = 1 + divideUp(l.groups*descriptorSize, blockSize)
	l.inodeBitmaps = l.blockBitmaps + l.groups
	l.root = l.inodeBitmaps + l.groups
	l.lostFound = l.root + 1
	l.journal = l.lostFound + 1
	l.inodeTables = l.journal + l.journalBlocks
	l.firstFree = l.inodeTables + l.groups*tableBlocks

	rand.Read(l.uuid[:])
	rand.Read(l.hashSeed[:])
	return l
}

func divideUp(n, by uint32) uint32 { return (n + by - 1) / by }

// Format writes an empty file system of size bytes to w, which must read as zeros.
func Format(w io.WriterAt, size int64) error {
	if size < MinSize || size > MaxSize {
		return fault.New(fault.Invalid,
			"cannot make a file system of %d bytes; choose a size from 64 MiB to 1 TiB", size)
	}
	l := newLayout(size)
	type piece struct {
		block uint32
		data  []byte
	}
	pieces := []piece{
		{1, l.descriptors()},
		{l.inodeBitmaps, bitmap(lostFoundInode, l.groupInodes)},
		{l.root, directory(entry{".", rootInode}, entry{"..", rootInode}, entry{"lost+found", lostFoundInode})},
		{l.lostFound, directory(entry{".", lostFoundInode}, entry{"..", rootInode})},
		{l.journal, l.journalSuperblock()},
		{l.inodeTables, l.firstInodes()},
	}
	for group := range l.groups {
		if l.hasBlockBitmap(group) {
			pieces = append(pieces, piece{l.blockBitmaps + group, bitmap(l.blocksOf(group))})
		}
	}
	// The superblock goes last, so that an unfinished file system is not recognised as one.
	for _, p := range append(pieces, piece{0, l.firstBlock()}) {
		if _, err := w.WriteAt(p.data, int64(p.block)*blockSize); err != nil {
			return fmt.Errorf("format the disk: %w", err)
		}
	}
	return nil
}
