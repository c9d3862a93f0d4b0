//go:build vm

package sandbox

import (
	"strconv"
	"testing"
)

func TestVMOnlyAWideForkWritesBackFirst(t *testing.T) {
	// Each CPU adds to the kernel's counts in batches, so they are off by a few pages either way.
	const written, uncounted = 6 << 10, 512 // KiB
	pending := func(s *Sandbox) int {
		return get(strconv.Atoi(sh(t, s, `awk '/^(Dirty|Writeback):/ {sum += $2} END {print sum}' /proc/meminfo`)))(t)
	}
	s := create(t, "web", Config{})
	want := sh(t, s, "sync; dd if=/dev/urandom of=data bs=1M count=6 status=none; md5sum data")
	if got := pending(fork(t, s, 1)[0]); got < written-uncounted {
		t.Errorf("an only child has %d KiB to write, so its fork waited for the disk", got)
	}
	for _, child := range fork(t, s, wideFork) {
		if got := pending(child); got > written/4 {
			t.Errorf("%s has %d KiB of its parent's to write", child.Name(), got)
		}
		expect(t, child, "md5sum data", want)
	}
}
