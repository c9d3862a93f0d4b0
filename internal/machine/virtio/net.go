package virtio

import (
	"sync"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/devices"
)

// From virtio 1.2, section 5.1.
const (
	netHeaderSize  = 12
	netDataValid   = 2  // in the header's first byte
	netBufferCount = 10 // offset in the header

	maxFrame      = devices.MTU + 14
	maxInboxBytes = 8 << 20
	frameOverhead = 128 // what a waiting frame costs beyond its bytes
)

var guestMAC = []byte{0x5a, 0x94, 0xef, 0xe4, 0x0c, 0x02}

// Net is a virtio network card. TCP and UDP checksums are left out in both directions.
type Net struct {
	*Device
	stateless
	send atomic.Pointer[func([]byte)]

	inboxMu    sync.Mutex // guards the rest
	inbox      []*scratch // each a header and a frame
	inboxBytes int
}

// NewNet makes a network card that is plugged into nothing.
func NewNet(wiring Wiring) *Net {
	const checksums, mtu, mac, mergedBuffers = 1<<0 | 1<<1, 1 << 3, 1 << 5, 1 << 15
	d := description{name: "network", id: 1, queueSizes: []uint16{512, 256}, config: make([]byte, 12)}
	d.features = checksums | mtu | mac | mergedBuffers
	copy(d.config, guestMAC)
	le.PutUint16(d.config[10:], devices.MTU)
	n := new(Net)
	n.Device = newDevice(d, n, wiring)
	return n
}

// SetSend says where the guest's frames go. A frame is valid only during the call.
func (n *Net) SetSend(send func(frame []byte)) { n.send.Store(&send) }

// Deliver queues a copy of a frame for the guest, or drops it if too much is waiting.
func (n *Net) Deliver(frame []byte) {
	n.inboxMu.Lock()
	defer n.inboxMu.Unlock()
	if len(frame) > maxFrame || n.inboxBytes+len(frame) > maxInboxBytes {
		return
	}
	packet := borrowFrame(netHeaderSize + len(frame))
	copy(packet.data, []byte{netDataValid, netHeaderSize - 1: 0})
	copy(packet.data[netHeaderSize:], frame)
	n.inbox = append(n.inbox, packet)
	n.inboxBytes += cap(packet.data) + frameOverhead
	n.kick()
}

// Large frames have a pool of their own, so that a waiting one never pins a larger buffer.
var largeFrames = sync.Pool{New: func() any { return &scratch{make([]byte, netHeaderSize+maxFrame)} }}

func borrowFrame(size int) *scratch {
	if size < maxFrame/4 {
		return &scratch{make([]byte, size)}
	}
	s, _ := largeFrames.Get().(*scratch)
	s.data = s.data[:size]
	return s
}

func (n *Net) serve(queues []queue) (more bool, err error) {
	moreOut, err := queues[1].transmit(netHeaderSize+maxFrame+4, func(packet []byte) { // 4 for a VLAN tag
		if send := n.send.Load(); send != nil && *send != nil && len(packet) > netHeaderSize {
			(*send)(packet[netHeaderSize:])
		}
	})
	if err != nil {
		return false, err
	}
	moreIn, err := n.receive(&queues[0])
	return moreOut || moreIn, err
}

func (n *Net) receive(q *queue) (more bool, err error) {
	n.inboxMu.Lock()
	waiting := n.inbox // only this goroutine removes from it
	n.inboxMu.Unlock()
	if len(waiting) == 0 {
		return false, nil
	}
	const smallestBuffer = 1024 // of Linux's; only a guess at how many to look at
	chains, others, err := q.peek(len(waiting) + len(waiting[0].data)*len(waiting)/smallestBuffer)
	if err == nil && others && capacity(chains) < len(waiting[0].data) {
		chains, _, err = q.peek(int(q.Size))
	}
	if err != nil {
		return false, err
	}
	buffer := borrow(0)
	defer buffer.release()
	used, sent := 0, 0
	for _, packet := range waiting {
		end, left := used, len(packet.data)
		for ; end < len(chains) && left > 0; end++ {
			chains[end].written = min(left, total(chains[end].writable))
			left -= chains[end].written
		}
		if left > 0 || len(buffer.data) >= maxBatchBytes {
			break
		}
		le.PutUint16(packet.data[netBufferCount:], uint16(end-used))
		buffer.data = append(buffer.data, packet.data...)
		used, sent = end, sent+1
	}
	if again, err := q.setStarved(sent == 0); sent == 0 || err != nil {
		return again, err
	}
	n.dequeue(sent)
	return sent < len(waiting), q.fill(chains[:used], buffer.data)
}

func capacity(chains []chain) (sum int) {
	for _, c := range chains {
		sum += total(c.writable)
	}
	return sum
}

func (n *Net) dequeue(count int) {
	n.inboxMu.Lock()
	defer n.inboxMu.Unlock()
	for _, packet := range n.inbox[:count] {
		n.inboxBytes -= cap(packet.data) + frameOverhead
		if cap(packet.data) > maxFrame {
			largeFrames.Put(packet)
		}
	}
	clear(n.inbox[:count])
	n.inbox = n.inbox[count:]
}
