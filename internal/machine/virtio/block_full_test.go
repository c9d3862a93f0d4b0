package virtio

import (
	"bytes"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

type fillable struct {
	sectors
	full atomic.Bool
}

func (f *fillable) Write(data []byte, offset int64) error {
	if f.full.Load() {
		return syscall.ENOSPC
	}
	return f.sectors.Write(data, offset)
}

func TestBlockWaitsAWhileForRoomOnTheHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, wiring := newDriver(t)
		disk := &fillable{sectors: make(sectors, sectorSize)}
		d.start(NewBlock(wiring, disk, sectorSize, false).Device, 8)
		write := func() {
			disk.full.Store(true)
			d.add(0, [][]byte{blockHeader(blockWrite, 0), bytes.Repeat([]byte{7}, sectorSize)}, 1)
			d.device.kick()
		}
		// after lets the device work by itself, and then returns its answer without serving it again.
		after := func(wait time.Duration) []byte {
			d.device.Resume()
			time.Sleep(wait)
			d.device.Quiesce()
			if d.interrupts == 0 {
				return nil
			}
			d.interrupts = 0
			return d.take(0)[0]
		}

		write()
		if reply := after(roomTimeout/2 + roomRetry/2); reply != nil {
			t.Fatalf("the write ended early, with %v", reply)
		}
		copied := NewBlock(wiring, disk, sectorSize, false)
		if err := copied.Load(d.device.Save()); err != nil {
			t.Fatal(err)
		}
		d.device = copied.Device
		disk.full.Store(false)
		if reply := after(time.Second); !bytes.Equal(reply, []byte{blockOK}) || disk.sectors[0] != 7 {
			t.Fatalf("with room again, a copy answered %v", reply)
		}

		// A lasting shortage is waited for once, and not once for each request.
		for _, wait := range []time.Duration{roomTimeout + time.Second, roomRetry / 2} {
			write()
			if reply := after(wait); !bytes.Equal(reply, []byte{blockFailed}) {
				t.Fatalf("after %v without room, got %v", wait, reply)
			}
		}
	})
}
