package guest

import (
	"testing"

	internal "github.com/kosa8-vmm/kosa8/internal/guest"
)

func TestImageDiskIsZeroAroundItsImage(t *testing.T) {
	for at, want := range map[int64]string{
		-9: "\x00\x00\x00\x00", -1: "\x00abc", 0: "abc\x00", 2: "c\x00\x00\x00", 9: "\x00\x00\x00\x00",
	} {
		got := []byte("????")
		if n, err := imageDisk(
			"abc",
		).ReadAt(got, internal.ImageOffset(0)+at); n != 4 || err != nil ||
			string(got) != want {
			t.Errorf("at %d: read %d bytes %q (%v), want %q", at, n, got, err, want)
		}
	}
}
