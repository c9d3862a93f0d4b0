package space

import (
	"encoding/binary"
	"fmt"
)

// A space maps one shared file of mailboxes. The stubs use these constants through go_asm.h.
const (
	stubAddress      = 0x400000
	mailboxesAddress = 0x10000000
	mailboxesSize    = 4 << 20
	threadBoxSize    = 512
	maxThreads       = 64
	controlBoxOffset = maxThreads * threadBoxSize

	// A mailbox starts with this header. Records follow it, and then the batch's buffers.
	boxBusy    = 0  // u32: 1 while the stub works
	boxReplyFD = 4  // u32: the eventfd that the stub writes when it is done
	boxFirst   = 8  // address of the first record
	boxEnd     = 16 // address after the last record
	boxOne     = 24 // the value 1, for the eventfd
	boxRecords = 32

	// One system call. The stub copies a word from recordFrom to recordTo first.
	recordNumber  = 0
	recordArgs    = 8
	recordResult  = 56
	recordFrom    = 64
	recordTo      = 72
	recordMayFail = 80
	recordSize    = 88
)

// MemoryAddress is where a space's large mapping goes. It is aligned for every huge page size.
const MemoryAddress = 1 << 32

var le = binary.LittleEndian

func recordOffset(index int) int { return boxRecords + index*recordSize }

// encode lays the batch out in a mailbox that the stub sees at address.
func (b *Batch) encode(box []byte, address uint64) error {
	data := recordOffset(len(b.calls))
	if data+len(b.data) > len(box) {
		return fmt.Errorf("a batch of %d bytes does not fit its mailbox", data+len(b.data))
	}
	at := func(offset int) uint64 { return address + uint64(offset) }
	clear(box[boxRecords:data])
	for i := range b.calls {
		c, start := &b.calls[i], recordOffset(i)
		record := box[start:]
		le.PutUint64(record[recordNumber:], uint64(c.number))
		from, to := start, start
		for n, arg := range c.args {
			switch c.kinds[n] {
			case plainValue:
				le.PutUint64(record[recordArgs+8*n:], arg)
			case bufferOffset:
				le.PutUint64(record[recordArgs+8*n:], at(data)+arg)
			case callIndex:
				from, to = recordOffset(int(arg))+recordResult, start+recordArgs+8*n
			}
		}
		le.PutUint64(record[recordFrom:], at(from))
		le.PutUint64(record[recordTo:], at(to))
		if c.mayFail {
			record[recordMayFail] = 1
		}
	}
	copy(box[data:], b.data)
	for _, p := range b.pointers {
		le.PutUint64(box[data+p.at:], at(data+p.to))
	}
	le.PutUint64(box[boxFirst:], at(boxRecords))
	le.PutUint64(box[boxEnd:], at(data))
	le.PutUint64(box[boxOne:], 1)
	return nil
}

// decode copies results and buffers back, and returns the failure that stopped the batch.
func (b *Batch) decode(box []byte) error {
	copy(b.data, box[recordOffset(len(b.calls)):])
	var failure error
	for i := range b.calls {
		c := &b.calls[i]
		c.result = int64(le.Uint64(box[recordOffset(i)+recordResult:]))
		if failure == nil && !c.mayFail {
			failure = b.Err(Result(i))
		}
	}
	return failure
}
