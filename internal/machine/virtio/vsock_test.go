package virtio

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/devices"
)

func startVsock(t testing.TB) (*driver, *Vsock, net.Conn) {
	d, wiring := newDriver(t)
	device := NewVsock(wiring)
	d.start(device.Device, 128)
	conn, err := device.Dial(9)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { device.Disconnect(net.ErrClosed) })
	return d, device, conn
}

// firstLink is the connection that startVsock opens.
var firstLink = link{Host: 1 << 10, Guest: 9}

func guestPacket(h vsockHeader, payload []byte) []byte {
	h.link, h.length = link{firstLink.Guest, firstLink.Host}, uint32(len(payload))
	packet := h.appendTo(nil)
	packet[0], packet[8] = devices.GuestCID, hostCID
	return append(packet, payload...)
}

func (d *driver) say(h vsockHeader, payload []byte) {
	d.add(1, [][]byte{guestPacket(h, payload)})
	d.take(1)
}

// hear returns the operations and the data that the guest receives.
func (d *driver) hear() (ops []byte, data []byte) {
	for len(d.rings[0].pending) < 100 {
		d.add(0, nil, vsockHeaderSize+4096)
	}
	for _, packet := range d.take(0) {
		ops, data = append(ops, packet[30]), append(data, packet[vsockHeaderSize:]...)
	}
	return ops, data
}

func TestVsockSendsNoMoreThanTheGuestHasRoomFor(t *testing.T) {
	d, _, conn := startVsock(t)
	message := bytes.Repeat([]byte("0123456789"), 10_000)
	_, _ = conn.Write(message)
	conn.Close()
	ops, got := d.hear()
	if ops[0] != opRequest || len(got) != earlyCredit {
		t.Fatalf("before an answer came operations %v and %d bytes", ops, len(got))
	}
	const room = 30_000
	for op := uint16(opResponse); len(got) < len(message); op = opCreditUpdate {
		d.say(vsockHeader{op: op, bufferSize: room, drained: uint32(len(got))}, nil)
		var more []byte
		if ops, more = d.hear(); len(more) != min(room, len(message)-len(got)) {
			t.Fatalf("%d bytes came after %d", len(more), len(got))
		}
		got = append(got, more...)
	}
	if !bytes.Equal(got, message) || ops[len(ops)-1] != opReset {
		t.Errorf("the data changed, or the close is missing from %v", ops)
	}
}

func TestVsockGuestThatOverrunsItsWindowIsCutOff(t *testing.T) {
	d, _, conn := startVsock(t)
	d.hear()
	d.say(vsockHeader{op: opResponse, bufferSize: windowSize}, nil)
	for range 2 * windowSize / maxVsockPayload {
		d.say(vsockHeader{op: opData, bufferSize: windowSize}, make([]byte, maxVsockPayload))
	}
	if got, err := io.ReadAll(conn); len(got) != windowSize || !errors.Is(err, syscall.EPROTO) {
		t.Errorf("read %d bytes, then %v", len(got), err)
	}
}

func TestVsockCopyResetsInheritedConnectionsAndReusesNoPort(t *testing.T) {
	d, parent, inherited := startVsock(t)
	d.hear()
	child := NewVsock(parent.wiring)
	if err := child.Load(parent.Save()); err != nil {
		t.Fatal(err)
	}
	d.device = child.Device
	conn, err := child.Dial(9)
	if err != nil {
		t.Fatal(err)
	}
	if ops, _ := d.hear(); !bytes.Equal(ops, []byte{opReset, opRequest}) || conn.LocalAddr() == inherited.LocalAddr() {
		t.Errorf("the guest heard %v, from %v", ops, conn.LocalAddr())
	}
}

func TestVsockDeadlinesWakeReadersAndWriters(t *testing.T) {
	_, _, conn := startVsock(t)
	_ = conn.SetDeadline(time.Now().Add(10 * time.Millisecond))
	_, readErr := conn.Read(make([]byte, 1))
	_ = conn.SetDeadline(time.Now().Add(10 * time.Millisecond))
	_, writeErr := conn.Write(make([]byte, windowSize+1))
	if !errors.Is(readErr, os.ErrDeadlineExceeded) || !errors.Is(writeErr, os.ErrDeadlineExceeded) {
		t.Errorf("got %v and %v", readErr, writeErr)
	}
}
