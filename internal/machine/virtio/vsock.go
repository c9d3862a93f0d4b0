package virtio

import (
	"errors"
	"net"
	"sync"
	"syscall"

	"github.com/kosa8-vmm/kosa8/devices"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// From virtio 1.2, section 5.10.
const (
	hostCID         = 2
	vsockHeaderSize = 44
	vsockStream     = 1

	opRequest       = 1
	opResponse      = 2
	opReset         = 3
	opShutdown      = 4
	opData          = 5
	opCreditUpdate  = 6
	opCreditRequest = 7

	shutReceive = 1
	shutSend    = 2

	maxVsockPayload = 64 << 10
	maxConnections  = 1024
	maxResets       = 4 * maxConnections
)

// link names a connection.
type link struct {
	Host  uint32 `json:"host"`
	Guest uint32 `json:"guest"`
}

// vsockHeader is struct virtio_vsock_hdr, without what is the same in every packet.
type vsockHeader struct {
	link
	op                  uint16
	length, flags       uint32
	bufferSize, drained uint32
}

func (h vsockHeader) appendTo(data []byte) []byte {
	data = le.AppendUint64(le.AppendUint64(data, hostCID), devices.GuestCID)
	data = le.AppendUint32(le.AppendUint32(le.AppendUint32(data, h.Host), h.Guest), h.length)
	data = le.AppendUint16(le.AppendUint16(data, vsockStream), h.op)
	return le.AppendUint32(le.AppendUint32(le.AppendUint32(data, h.flags), h.bufferSize), h.drained)
}

func parseVsockPacket(packet []byte) (h vsockHeader, payload []byte, ok bool) {
	if len(packet) < vsockHeaderSize || le.Uint64(packet[8:]) != hostCID {
		return h, nil, false
	}
	h = vsockHeader{
		link:   link{Guest: le.Uint32(packet[16:]), Host: le.Uint32(packet[20:])},
		length: le.Uint32(packet[24:]), op: le.Uint16(packet[30:]), flags: le.Uint32(packet[32:]),
		bufferSize: le.Uint32(packet[36:]), drained: le.Uint32(packet[40:]),
	}
	if payload = packet[vsockHeaderSize:]; uint64(h.length) > uint64(len(payload)) {
		return h, nil, false
	}
	return h, payload[:h.length], true
}

// vsockState lists the connections that the guest may think open. A copy resets each of them,
// which unlike a transport reset cannot catch a connection that the copy makes afterwards.
type vsockState struct {
	NextPort uint32 `json:"next_port"`
	Open     []link `json:"open"`
}

// Vsock is the host's end of virtio-vsock. Only the host opens connections.
type Vsock struct {
	*Device

	connsMu  sync.Mutex // guards the rest, and every conn
	conns    map[link]*conn
	due      []*conn // those that may have something to send, round-robin
	resets   []link
	nextPort uint32
	closed   error
}

// NewVsock makes a vsock device.
func NewVsock(wiring Wiring) *Vsock {
	d := description{name: "vsock", id: 19, queueSizes: []uint16{128, 128, 8}}
	d.config = le.AppendUint64(nil, devices.GuestCID)
	v := &Vsock{conns: map[link]*conn{}}
	v.Device = newDevice(d, v, wiring)
	return v
}

// Dial connects to a port of the guest. It does not wait for the answer, so that the first
// bytes can travel with the request: a refusal shows on Read.
func (v *Vsock) Dial(port uint32) (net.Conn, error) {
	const firstPort, ports = 1 << 10, 1 << 31
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	if v.closed != nil {
		return nil, v.closed
	}
	if len(v.conns) >= maxConnections {
		return nil, fault.New(fault.Exhausted, "the machine has %d open connections, which is the limit; close some",
			maxConnections)
	}
	c := &conn{device: v, guestBufferSize: earlyCredit}
	c.changed.L = &v.connsMu
	for c.Host == 0 || v.conns[c.link] != nil {
		c.link = link{Host: firstPort + v.nextPort%ports, Guest: port}
		v.nextPort++
	}
	v.conns[c.link] = c
	c.schedule()
	return c, nil
}

// Disconnect fails every connection, present and future, with cause.
func (v *Vsock) Disconnect(cause error) {
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	v.closed = cause
	v.dropAll(cause)
}

func (v *Vsock) dropAll(cause error) {
	for _, c := range v.conns {
		c.drop(cause)
	}
	v.due, v.resets = nil, nil
}

func (v *Vsock) reset() {
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	v.dropAll(syscall.ECONNRESET)
}

func (v *Vsock) save(state *State) {
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	state.Vsock = &vsockState{v.nextPort, append([]link(nil), v.resets...)}
	for _, c := range v.conns {
		if c.requested {
			state.Vsock.Open = append(state.Vsock.Open, c.link)
		}
	}
}

func (v *Vsock) load(state State) error {
	if state.Vsock == nil || len(state.Vsock.Open) > 4*maxResets {
		return fault.New(fault.Corrupt, "its list of connections is missing or too long")
	}
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	v.nextPort, v.resets = state.Vsock.NextPort, append([]link(nil), state.Vsock.Open...)
	if len(v.resets) > 0 {
		v.kick()
	}
	return nil
}

func (v *Vsock) serve(queues []queue) (more bool, err error) {
	moreOut, err := queues[1].transmit(vsockHeaderSize+maxVsockPayload, v.handle)
	if err != nil {
		return false, err
	}
	moreIn, err := v.receive(&queues[0])
	return moreOut || moreIn, err
}

func (v *Vsock) handle(packet []byte) {
	h, payload, ok := parseVsockPacket(packet)
	if !ok {
		return
	}
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	if c := v.conns[h.link]; c != nil && c.requested {
		c.handle(h, payload)
	} else if h.op != opReset {
		v.queueReset(h.link)
	}
}

// queueReset drops what a guest that takes no packets has provoked beyond the limit.
func (v *Vsock) queueReset(l link) {
	if last := len(v.resets) - 1; last < maxResets && (last < 0 || v.resets[last] != l) {
		v.resets = append(v.resets, l)
	}
}

func (v *Vsock) hasWork() bool {
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	return len(v.resets)+len(v.due) > 0
}

func (v *Vsock) receive(q *queue) (more bool, err error) {
	if !v.hasWork() {
		return false, nil
	}
	chains, _, err := q.peek(64)
	if err != nil {
		return false, err
	}
	if again, err := q.setStarved(len(chains) == 0); len(chains) == 0 || err != nil {
		return again, err
	}
	buffer := borrow(0)
	defer buffer.release()
	used, err := v.pack(chains, buffer)
	if used == 0 || err != nil {
		return false, err
	}
	return used == len(chains), q.fill(chains[:used], buffer.data)
}

// pack puts one packet for each chain into buffer, while there are any to send.
func (v *Vsock) pack(chains []chain, buffer *scratch) (used int, err error) {
	v.connsMu.Lock()
	defer v.connsMu.Unlock()
	for used < len(chains) && len(v.resets)+len(v.due) > 0 {
		room, start := total(chains[used].writable)-vsockHeaderSize, len(buffer.data)
		if room < 1 {
			return 0, errors.New("a receive buffer is too small for a packet")
		}
		if len(v.resets) > 0 {
			buffer.data = vsockHeader{link: v.resets[0], op: opReset}.appendTo(buffer.data)
			v.resets = v.resets[1:]
		} else {
			c := v.due[0]
			v.due[0], v.due = nil, v.due[1:]
			buffer.data = c.appendPacket(buffer.data, min(room, maxVsockPayload))
			if c.scheduled = len(buffer.data) > start; !c.scheduled {
				continue
			}
			v.due = append(v.due, c)
		}
		chains[used].written = len(buffer.data) - start
		used++
	}
	return used, nil
}
