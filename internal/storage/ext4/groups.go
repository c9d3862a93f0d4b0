package ext4

import (
	"encoding/binary"
	"slices"
)

var le = binary.LittleEndian

// firstBlock holds struct ext4_super_block.
func (l *layout) firstBlock() []byte {
	const (
		hasJournal, extAttr, dirIndex, sparseSuper2                         = 0x4, 0x8, 0x20, 0x200
		fileType, extents, flexGroups                                       = 0x2, 0x40, 0x200
		sparseSuper, largeFile, hugeFile, groupChecksums, dirLinks, bigNode = 0x1, 0x2, 0x8, 0x10, 0x20, 0x40
		userXattr, posixACL                                                 = 0x4, 0x8
	)
	block := make([]byte, blockSize)
	s := block[1024:]
	le.PutUint32(s[0x00:], l.groups*l.groupInodes)                // s_inodes_count
	le.PutUint32(s[0x04:], l.blocks)                              // s_blocks_count_lo
	le.PutUint32(s[0x0c:], l.blocks-l.firstFree)                  // s_free_blocks_count_lo
	le.PutUint32(s[0x10:], l.groups*l.groupInodes-lostFoundInode) // s_free_inodes_count
	le.PutUint32(s[0x18:], 2)                                     // s_log_block_size: 1024 << 2
	le.PutUint32(s[0x1c:], 2)                                     // s_log_cluster_size
	le.PutUint32(s[0x20:], groupBlocks)                           // s_blocks_per_group
	le.PutUint32(s[0x24:], groupBlocks)                           // s_clusters_per_group
	le.PutUint32(s[0x28:], l.groupInodes)                         // s_inodes_per_group
	le.PutUint32(s[0x30:], l.now)                                 // s_wtime
	le.PutUint16(s[0x36:], 0xffff)                                // s_max_mnt_count: no limit
	le.PutUint16(s[0x38:], 0xef53)                                // s_magic
	le.PutUint16(s[0x3a:], 1)                                     // s_state: clean
	le.PutUint16(s[0x3c:], 2)                                     // s_errors: remount read-only
	le.PutUint32(s[0x40:], l.now)                                 // s_lastcheck
	le.PutUint32(s[0x4c:], 1)                                     // s_rev_level: dynamic
	le.PutUint32(s[0x54:], lostFoundInode)                        // s_first_ino
	le.PutUint16(s[0x58:], inodeSize)                             // s_inode_size

	le.PutUint32(s[0x5c:], hasJournal|extAttr|dirIndex|sparseSuper2)                       // s_feature_compat
	le.PutUint32(s[0x60:], fileType|extents|flexGroups)                                    // s_feature_incompat
	le.PutUint32(s[0x64:], sparseSuper|largeFile|hugeFile|groupChecksums|dirLinks|bigNode) // s_feature_ro_compat

	copy(s[0x68:], l.uuid[:])                          // s_uuid
	le.PutUint32(s[0xe0:], journalInode)               // s_journal_inum
	copy(s[0xec:], l.hashSeed[:])                      // s_hash_seed
	s[0xfc] = 1                                        // s_def_hash_version: half MD4
	s[0xfd] = 1                                        // s_jnl_backup_type: s_jnl_blocks is set
	le.PutUint32(s[0x100:], userXattr|posixACL)        // s_default_mount_opts
	le.PutUint32(s[0x108:], l.now)                     // s_mkfs_time
	putExtent(s[0x10c:], l.journal, l.journalBlocks)   // s_jnl_blocks: the journal's i_block,
	le.PutUint32(s[0x14c:], l.journalBlocks*blockSize) // and its i_size
	le.PutUint16(s[0x15c:], extraInodeSize)            // s_min_extra_isize
	le.PutUint16(s[0x15e:], extraInodeSize)            // s_want_extra_isize
	le.PutUint32(s[0x160:], 2)                         // s_flags: unsigned hash, whatever the CPU
	s[0x174] = 4                                       // s_log_groups_per_flex
	le.PutUint32(s[0x248:], l.firstFree-2)             // s_overhead_clusters: all but the directories
	return block
}

// blocksOf returns how many of a group's blocks are in use, which are its first, and how many it has.
func (l *layout) blocksOf(group uint32) (used, total uint32) {
	start := group * groupBlocks
	total = min(l.blocks-start, groupBlocks)
	return min(max(l.firstFree, start)-start, total), total
}

// hasBlockBitmap reports whether a group's bitmap is written out. e2fsck insists on the last one.
func (l *layout) hasBlockBitmap(group uint32) bool {
	used, _ := l.blocksOf(group)
	return used > 0 || group == l.groups-1
}

// descriptors returns a struct ext4_group_desc for each group.
func (l *layout) descriptors() []byte {
	const inodesUninit, blocksUninit, tableZeroed = 0x1, 0x2, 0x4
	table := make([]byte, (l.blockBitmaps-1)*blockSize)
	for group := range l.groups {
		// A table marked as zeroed gives the kernel's lazy initialisation nothing to write.
		var flags uint16 = tableZeroed | inodesUninit
		freeInodes, directories := uint16(l.groupInodes), uint16(0)
		if group == 0 {
			flags, freeInodes, directories = tableZeroed, freeInodes-lostFoundInode, 2
		}
		if !l.hasBlockBitmap(group) {
			flags |= blocksUninit
		}
		used, total := l.blocksOf(group)

		d := table[group*descriptorSize:]
		le.PutUint32(d[0x00:], l.blockBitmaps+group)                               // bg_block_bitmap_lo
		le.PutUint32(d[0x04:], l.inodeBitmaps+group)                               // bg_inode_bitmap_lo
		le.PutUint32(d[0x08:], l.inodeTables+group*(l.groupInodes/inodesPerBlock)) // bg_inode_table_lo
		le.PutUint16(d[0x0c:], uint16(total-used))                                 // bg_free_blocks_count_lo
		le.PutUint16(d[0x0e:], freeInodes)                                         // bg_free_inodes_count_lo
		le.PutUint16(d[0x10:], directories)                                        // bg_used_dirs_count_lo
		le.PutUint16(d[0x12:], flags)                                              // bg_flags
		le.PutUint16(d[0x1c:], freeInodes)                                         // bg_itable_unused_lo
		le.PutUint16(d[0x1e:], crc16(slices.Concat(l.uuid[:], le.AppendUint32(nil, group), d[:0x1e])))
	}
	return table
}

// crc16 is CRC-16/MODBUS, which bg_checksum uses.
func crc16(data []byte) uint16 {
	crc := uint16(0xffff)
	for _, b := range data {
		crc ^= uint16(b)
		for range 8 {
			crc = crc>>1 ^ 0xa001*(crc&1)
		}
	}
	return crc
}

// bitmap returns a block with the first used bits set, and as padding those from total on.
func bitmap(used, total uint32) []byte {
	block := make([]byte, blockSize)
	for i := range uint32(8 * blockSize) {
		if i < used || i >= total {
			block[i/8] |= 1 << (i % 8)
		}
	}
	return block
}
