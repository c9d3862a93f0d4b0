package virtio

import (
	"bytes"
	"slices"
	"testing"
)

func TestNetWaitsForEnoughBuffersAndMergesThem(t *testing.T) {
	d, wiring := newDriver(t)
	card := NewNet(wiring)
	d.start(card.Device, 64)
	frame := bytes.Repeat([]byte("frame"), 1000)
	card.Deliver(frame)
	for range 50 { // far smaller than Linux's, and one too few
		d.add(0, nil, 100)
	}
	if got := d.take(0); len(got) > 0 {
		t.Fatalf("part of a frame came in %d buffers", len(got))
	}
	if d.ram[ringsStart-4+eventFlags] == eventsOff {
		t.Fatal("the device needs buffers, but has asked not to hear of them")
	}
	d.add(0, nil, 100)
	packet := slices.Concat(d.take(0)...)
	if !bytes.Equal(packet[netHeaderSize:], frame) || le.Uint16(packet[netBufferCount:]) != 51 {
		t.Errorf("got %d bytes with the header %v", len(packet), packet[:netHeaderSize])
	}
}

func TestNetInboxIsBounded(t *testing.T) {
	_, wiring := newDriver(t)
	for _, size := range []int{0, 60, maxFrame / 4, maxFrame} {
		card, frame := NewNet(wiring), make([]byte, size)
		for range 100_000 {
			card.Deliver(frame)
		}
		held := 0
		for _, packet := range card.inbox {
			held += cap(packet.data) + frameOverhead
		}
		if held > maxInboxBytes+2*maxFrame || held < maxInboxBytes/2 {
			t.Errorf("frames of %d bytes hold %d", size, held)
		}
	}
}
