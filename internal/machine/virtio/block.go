package virtio

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// From virtio 1.2, section 5.2.
const (
	sectorSize      = 512
	blockHeaderSize = 16

	blockRead        = 0
	blockWrite       = 1
	blockFlush       = 4
	blockDiscard     = 11
	blockWriteZeroes = 13

	blockOK          = 0
	blockFailed      = 1
	blockUnsupported = 2

	// A request of 1 MiB in scattered pages fits one table, and so takes one round trip.
	blockQueueSize  = 512
	maxSegments     = blockQueueSize - 2
	maxSegmentSize  = 32 << 10
	maxClearSectors = 1 << 30 / sectorSize
)

var errBlockRange = errors.New("the request is out of range")

// Block is a virtio disk.
type Block struct {
	*Device
	stateless
	size     uint64
	readOnly bool
	storage  Storage  // guarded by Device.mu
	room     roomWait // likewise
	refusals atomic.Pointer[refusals]
}

type refusals struct {
	count int
	last  error
}

// Refusals counts the requests that failed because the host had no room, and says why the last did.
func (b *Block) Refusals() (count int, last error) {
	if r := b.refusals.Load(); r != nil {
		return r.count, r.last
	}
	return 0, nil
}

// NewBlock makes a disk of size bytes.
func NewBlock(wiring Wiring, storage Storage, size int64, readOnly bool) *Block {
	const segmentLimits, readOnlyFeature, flush, discardAndZero = 1<<1 | 1<<2, 1 << 5, 1 << 9, 1<<13 | 1<<14
	d := description{name: "block", id: 2, queueSizes: []uint16{blockQueueSize}, config: make([]byte, 60)}
	d.features = indirectFeature | segmentLimits | flush | discardAndZero
	if readOnly {
		d.features = indirectFeature | segmentLimits | readOnlyFeature
	}
	le.PutUint64(d.config, uint64(size/sectorSize))
	for offset, value := range map[int]uint32{ // struct virtio_blk_config
		8: maxSegmentSize, 12: maxSegments,
		36: maxClearSectors, 40: 1, 44: 4096 / sectorSize, // discard: size, segments, alignment
		48: maxClearSectors, 52: 1, 56: 1, // write zeroes: size, segments, may unmap
	} {
		le.PutUint32(d.config[offset:], value)
	}
	b := &Block{size: uint64(size), readOnly: readOnly, storage: storage}
	b.Device = newDevice(d, b, wiring)
	b.room.wake = b.kick
	return b
}

// SetStorage swaps the back end. When it returns, the old one is no longer in use.
func (b *Block) SetStorage(storage Storage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.storage = storage
}

func (b *Block) serve(queues []queue) (more bool, err error) {
	q := &queues[0]
	chains, more, err := q.peek(32)
	if err != nil {
		return false, err
	}
	work := 0
	for i := range chains {
		if work >= maxBatchBytes {
			chains, more = chains[:i], true
			break
		}
		cost, err := b.request(q.memory, &chains[i])
		if errors.Is(err, errAwaitingRoom) {
			return false, q.finish(chains[:i])
		}
		if err != nil {
			return false, err
		}
		work += cost
	}
	return more, q.finish(chains)
}

// request serves one chain, and returns how much of the batch's budget that took.
func (b *Block) request(memory GuestMemory, c *chain) (cost int, err error) {
	in, out := total(c.readable), total(c.writable)
	if in < blockHeaderSize || out < 1 || in+out > blockHeaderSize+maxSegments*maxSegmentSize+1 {
		return 0, fmt.Errorf("a request has %d bytes to read and %d to write", in, out)
	}
	// The data that follows the header starts on a cache line, as copies are slower otherwise.
	const padding = 64 - blockHeaderSize
	buffer := borrow(padding + in + out)
	defer buffer.release()
	request, reply := buffer.data[padding:][:in], buffer.data[padding+in:]
	if err := memory.Gather(request, c.readable); err != nil {
		return 0, err
	}
	kind, sector, payload := le.Uint32(request), le.Uint64(request[8:]), request[blockHeaderSize:]
	status, cost := byte(blockOK), in+out
	var failure error
	switch {
	case kind == blockRead:
		failure = b.within(sector, out-1, func(at int64) error { return b.storage.Read(reply[:out-1], at) })
	case b.readOnly:
		status = blockFailed
	case kind == blockWrite:
		failure = b.within(sector, len(payload), func(at int64) error { return b.storage.Write(payload, at) })
	case kind == blockFlush:
		failure, cost = b.storage.Flush(), maxBatchBytes
	case (kind == blockDiscard || kind == blockWriteZeroes) && len(payload) == 16 &&
		le.Uint32(payload[8:]) <= maxClearSectors:
		first, length := le.Uint64(payload), int(le.Uint32(payload[8:]))*sectorSize
		failure = b.within(first, length, func(at int64) error { return b.storage.Zero(at, int64(length)) })
		cost = maxBatchBytes / 16
	default:
		status = blockUnsupported
	}
	if b.room.again(failure) {
		return 0, errAwaitingRoom
	}
	if failure != nil {
		status = blockFailed
	}
	if fault.CodeOf(failure) == fault.Exhausted {
		count, _ := b.Refusals()
		b.refusals.Store(&refusals{count + 1, failure})
	}
	reply[out-1], c.written = status, out
	if kind != blockRead || status != blockOK {
		clear(reply[:out-1])
	}
	return cost, memory.Scatter(reply, c.writable)
}

func (b *Block) within(sector uint64, length int, do func(offset int64) error) error {
	if sector > b.size/sectorSize || uint64(length) > b.size-sector*sectorSize {
		return errBlockRange
	}
	return do(int64(sector * sectorSize))
}

// A guest's file system does not recover from a failed write, and the host's disk is often full
// only until whatever filled it has failed and cleaned up. So a request waits a while for room.
const (
	roomTimeout = 10 * time.Second
	roomRetry   = 100 * time.Millisecond
)

var errAwaitingRoom = errors.New("the request waits for room on the host")

// roomWait leaves a request in its queue, so that a pause or fork does not wait for it.
type roomWait struct {
	wake        func()
	timer       *time.Timer
	first, last time.Time // refusals of the present shortage
	waiting     bool
}

// again reports whether a request that ended with failure is to be served again, and sees to that.
func (w *roomWait) again(failure error) bool {
	w.waiting = false
	if fault.CodeOf(failure) != fault.Exhausted {
		return false
	}
	now := time.Now()
	if now.Sub(w.last) > roomTimeout {
		w.first = now
	}
	w.last, w.waiting = now, now.Sub(w.first) < roomTimeout
	switch {
	case !w.waiting:
	case w.timer == nil:
		w.timer = time.AfterFunc(roomRetry, w.wake)
	default:
		w.timer.Reset(roomRetry)
	}
	return w.waiting
}

// save has a copy look at the waiting request, since the timer stays behind.
func (b *Block) save(state *State) { state.Kicked = b.room.waiting }
