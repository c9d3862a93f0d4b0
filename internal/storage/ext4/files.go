package ext4

import "encoding/binary"

const extraInodeSize = 32 // beyond the first 128 bytes; the rest holds extended attributes

// firstInodes returns the first block of the inode table.
func (l *layout) firstInodes() []byte {
	const regular, folder = 0x8000, 0x4000
	block := make([]byte, blockSize)
	at := func(inode int) []byte { return block[(inode-1)*inodeSize:] }
	l.putInode(at(rootInode), folder|0o755, 3, l.root, 1)
	l.putInode(at(journalInode), regular|0o600, 1, l.journal, l.journalBlocks)
	l.putInode(at(lostFoundInode), folder|0o700, 2, l.lostFound, 1)
	return block
}

// putInode writes a struct ext4_inode that root owns.
func (l *layout) putInode(b []byte, mode, links uint16, first, blocks uint32) {
	le.PutUint16(b[0x00:], mode)                 // i_mode
	le.PutUint32(b[0x04:], blocks*blockSize)     // i_size_lo
	le.PutUint16(b[0x1a:], links)                // i_links_count
	le.PutUint32(b[0x1c:], blocks*blockSize/512) // i_blocks_lo
	le.PutUint32(b[0x20:], 0x80000)              // i_flags: extents
	putExtent(b[0x28:], first, blocks)           // i_block
	le.PutUint16(b[0x80:], extraInodeSize)       // i_extra_isize

	for _, off := range []int{0x08, 0x0c, 0x10, 0x90} { // i_atime, i_ctime, i_mtime, i_crtime
		le.PutUint32(b[off:], l.now)
	}
}

// putExtent writes a struct ext4_extent_header and one struct ext4_extent.
func putExtent(b []byte, first, blocks uint32) {
	le.PutUint16(b[0:], 0xf30a)          // eh_magic
	le.PutUint16(b[2:], 1)               // eh_entries
	le.PutUint16(b[4:], 4)               // eh_max
	le.PutUint16(b[16:], uint16(blocks)) // ee_len
	le.PutUint32(b[20:], first)          // ee_start_lo
}

// An entry names a directory.
type entry struct {
	name  string
	inode uint32
}

// directory returns a block of struct ext4_dir_entry_2.
func directory(entries ...entry) []byte {
	block := make([]byte, blockSize)
	rest := block
	for i, e := range entries {
		length := 8 + (len(e.name)+3)&^3
		if i == len(entries)-1 {
			length = len(rest)
		}
		le.PutUint32(rest[0:], e.inode)
		le.PutUint16(rest[4:], uint16(length))
		rest[6], rest[7] = byte(len(e.name)), 2 // name_len, file_type
		copy(rest[8:], e.name)
		rest = rest[length:]
	}
	return block
}

// journalSuperblock returns the journal_superblock_t of an empty journal.
func (l *layout) journalSuperblock() []byte {
	be := binary.BigEndian
	block := make([]byte, blockSize)
	be.PutUint32(block[0x00:], 0xc03b3998)      // h_magic
	be.PutUint32(block[0x04:], 4)               // h_blocktype: superblock, version 2
	be.PutUint32(block[0x0c:], blockSize)       // s_blocksize
	be.PutUint32(block[0x10:], l.journalBlocks) // s_maxlen
	be.PutUint32(block[0x14:], 1)               // s_first
	be.PutUint32(block[0x18:], 1)               // s_sequence
	copy(block[0x30:], l.uuid[:])               // s_uuid
	be.PutUint32(block[0x40:], 1)               // s_nr_users
	return block
}
