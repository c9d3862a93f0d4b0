package virtio

import (
	"encoding/json"
	"testing"
)

// FuzzDevices gives each kind of device arbitrary rings, buffers, register writes and saved state.
// A device may stop with an error, but must not panic, spin or reach outside its storage.
func FuzzDevices(f *testing.F) {
	seed := func(kind byte, queue int, readable [][]byte, writable ...int) {
		d, _ := startBlock(f, false, 8)
		d.add(0, readable, writable...)
		state, _ := json.Marshal(d.device.Save())
		f.Add(kind, byte(queue), []byte(d.ram[ringsStart:][:8*descriptorSize]), []byte(d.ram[bufferStart:][:128]),
			[]byte{regQueueSel / 4, 1, 0, 0, 0}, state)
	}
	seed(0, 0, [][]byte{blockHeader(blockRead, 1)}, sectorSize, 1)
	seed(0, 0, [][]byte{blockHeader(blockDiscard, 0), blockHeader(1, 1)}, 1)
	seed(1, 0, nil, 4096)
	seed(1, 1, [][]byte{make([]byte, 80)})
	seed(2, 0, nil, 4096)
	seed(2, 1, [][]byte{guestPacket(vsockHeader{op: opData, bufferSize: 9}, []byte("data"))})
	seed(3, 0, nil, 64)
	seed(4, reportQueue, nil, 4096, 4096)
	f.Fuzz(func(t *testing.T, kind, queue byte, slots, buffers, writes, saved []byte) {
		var d *driver
		switch kind % 5 {
		case 0:
			d, _ = startBlock(t, false, 8)
		case 1:
			driver, wiring := newDriver(t)
			card := NewNet(wiring)
			card.SetSend(card.Deliver)
			card.Deliver(buffers)
			d = driver
			d.start(card.Device, 8)
		case 2:
			driver, _, conn := startVsock(t)
			_, _ = conn.Write(buffers[:min(len(buffers), windowSize)])
			d = driver
			d.add(0, nil, 100)
			d.take(0)
		case 4:
			d = startBalloon(t).driver
		default:
			driver, wiring := newDriver(t)
			d = driver
			d.start(NewEntropy(wiring), 8)
		}
		copy(d.ram[d.rings[int(queue)%len(d.rings)].base:], slots)
		copy(d.ram[bufferStart:], buffers)
		_ = d.serve()
		for ; len(writes) >= 5; writes = writes[5:] {
			d.device.Write(uint64(writes[0])*4, writes[1:5])
			d.device.Read(uint64(writes[1])*3, make([]byte, writes[2]%9))
		}
		_ = d.serve()
		var state State
		if json.Unmarshal(saved, &state) == nil && d.device.Load(state) == nil {
			_ = d.serve()
		}
	})
}
