package units

import (
	"math"
	"strconv"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"2G": 2 << 30, "512m": 512 << 20, "1.5GiB": 3 << 29, " 2 gb ": 2 << 30, "1Gi": 1 << 30, "010": 10,
		"0": 0, ".5K": 512,
		"512M": 512 << 20, "1.5gib": 3 << 29, "4096": 4096, "4096.0": 4096, "1T": 1 << 40, "2  G": 2 << 30,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "G", "-1G", "1,5G", "1.5", "1.2.3M", "2X", "2GG", "1e3", "8E", "8192P", "nan G", "0x1p4", "0.5", "1 2G",
		".",
	} {
		if _, err := ParseSize(
			text,
		); fault.CodeOf(err) != fault.Invalid ||
			!strings.Contains(err.Error(), strconv.Quote(text)) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestFormatSize(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0B", 1023: "1023B", 1<<20 + 1: "1MiB", 3 << 29: "1.5GiB", math.MaxInt64: "8EiB", -2048: "-2048B",
	} {
		if got := FormatSize(n); got != want {
			t.Errorf("%d: got %s, want %s", n, got, want)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("1.5GiB")
	f.Fuzz(func(t *testing.T, text string) {
		n, err := ParseSize(text)
		if err != nil || n >= 1<<60 {
			return
		}
		again, err := ParseSize(FormatSize(n))
		if err != nil || n < 0 || math.Abs(float64(again-n)) > float64(n)/19 {
			t.Fatalf("%q is %d, and %d once printed: %v", text, n, again, err)
		}
	})
}
