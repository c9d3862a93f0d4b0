package space

import (
	"errors"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func isOpenHere(fd Int) bool {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err == nil
}

func TestLocalPassesResultsAndPointersAndClosesWhatItMade(t *testing.T) {
	l := NewLocal(nil, nil)
	var b Batch
	fd := AddEventFD(&b)
	vector, count := b.Words(0, 8), b.Reserve(8)
	b.Point(vector, 0, b.Words(42))
	b.Call("write", unix.SYS_WRITEV, fd, vector, Int(1))
	b.Call("read", unix.SYS_READ, fd, count, Int(8))
	empty := b.Try("read", unix.SYS_READ, fd, count, Int(8))
	closed := AddEventFD(&b)
	b.Call("close", unix.SYS_CLOSE, closed)
	if err := l.Run(&b); err != nil || le.Uint64(b.Bytes(count)) != 42 || !errors.Is(b.Err(empty), unix.EAGAIN) {
		t.Fatalf("got %v, %v and %v", err, b.Bytes(count), b.Err(empty))
	}
	taken, err := l.Take(b.Value(fd)) // has the number that the batch closed
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(taken)
	l.Close()
	if isOpenHere(b.Value(fd)) || !isOpenHere(Int(taken)) || l.Run(&b) == nil {
		t.Error("Close must close the host's descriptors alone, and end it")
	}
}

func TestLocalEndsWhenASentBatchFails(t *testing.T) {
	var told error
	l := NewLocal(nil, func(err error) { told = err })
	defer l.Close()
	var b Batch
	b.Call("use no device", unix.SYS_FSYNC, l.Device())
	if err := l.Send(&b); !errors.Is(told, unix.EBADF) || !errors.Is(l.Run(new(Batch)), unix.EBADF) {
		t.Errorf("Send gave %v, and the owner was told %v", err, told)
	}
}

func TestLocalKickIsNeverLostAndCloseStopsAThread(t *testing.T) {
	l := NewLocal(nil, nil)
	var b Batch
	thread := l.AddThread(&b)
	b.Call("wait for a kick", unix.SYS_RT_SIGTIMEDWAIT, b.Words(1<<(KickSignal-1)), Int(0), Int(0), Int(8))
	for round := range 2000 {
		early := round%2 == 1
		if early {
			thread.Kick()
		}
		if err := thread.Start(&b); err != nil {
			t.Fatal(err)
		}
		if round%100 == 0 {
			runtime.GC() // stops the world with the same signal
		}
		if !early {
			thread.Kick()
		}
		if err := thread.Wait(&b); err != nil {
			t.Fatal(err)
		}
	}
	for range 3 { // more waits than kicks
		b.calls = append(b.calls, b.calls[0])
	}
	if err := thread.Start(&b); err != nil {
		t.Fatal(err)
	}
	l.Close()
	if thread.Wait(&b) == nil || thread.Start(&b) == nil {
		t.Error("a thread outlived its host")
	}
}
