//go:build vm && linux

package sandbox

import (
	"hash/crc32"
	"io"
	"math/rand/v2"
	"testing"
)

// heapWatch is a writer that notes the largest live heap, once every step bytes.
type heapWatch struct {
	step, seen int64
	peak       uint64
}

func (w *heapWatch) Write(data []byte) (int, error) {
	if next := w.seen + int64(len(data)); next/w.step > w.seen/w.step {
		w.peak = max(w.peak, liveHeap())
	}
	w.seen += int64(len(data))
	return len(data), nil
}

// The full stream is twice the guest's memory, so that neither side can be holding it.
func TestVMBinaryStreamSoak(t *testing.T) {
	size := int64(soakCount(16<<20, 1<<30))
	s := create(t, "pipe", Config{})
	settle(t, inner(s).m)
	block := make([]byte, 1<<20+1)
	get(rand.NewChaCha8([32]byte{}).Read(block))(t)
	sent, received, watch, before := crc32.NewIEEE(), crc32.NewIEEE(), &heapWatch{step: size / 4}, liveHeap()
	exit := get(s.Exec(t.Context(), Command{
		Args:   []string{"cat"},
		Stdin:  io.TeeReader(io.LimitReader(&repeated{block: block}, size), sent),
		Stdout: io.MultiWriter(received, watch),
	}))(t)
	if exit.Code != 0 || watch.seen != size || sent.Sum32() != received.Sum32() {
		t.Errorf("cat ended with %+v, and gave back %d of %d bytes, or other ones", exit, watch.seen, size)
	}
	if watch.peak > before+8<<20 {
		t.Errorf("the heap grew from %d to %d bytes", before, watch.peak)
	}
	t.Logf("%d MiB went each way, with the heap at most %d KiB larger", size>>20, (max(watch.peak, before)-before)>>10)
}

// repeated reads a block for ever.
type repeated struct {
	block []byte
	at    int
}

func (r *repeated) Read(data []byte) (int, error) {
	n := copy(data, r.block[r.at:])
	r.at = (r.at + n) % len(r.block)
	return n, nil
}
