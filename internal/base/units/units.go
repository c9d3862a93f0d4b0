// Package units parses and prints sizes in bytes. It holds no locks.
package units

import (
	"math"
	"strings"

	"github.com/docker/go-units"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// ParseSize reads a size such as 2G, 512M, 1.5GiB or 4096. As in Docker, every
// unit is a power of 1024 and case does not matter.
func ParseSize(s string) (int64, error) {
	text := strings.ToLower(strings.Join(strings.Fields(s), " "))
	if strings.HasSuffix(text, "i") { // as Kubernetes writes it
		text += "b"
	}
	size, err := units.RAMInBytes(text)
	switch {
	case err != nil || strings.ContainsAny(text, "+-_enx"): // the library takes any float, such as 1e3 or NaN
		return 0, fault.New(fault.Invalid, "invalid size %q: use a number and a unit, such as 512M, 2G or 1.5GiB", s)
	case !strings.ContainsAny(text, "kmgtp") && strings.Contains(strings.TrimRight(text, "0.b "), "."):
		return 0, fault.New(fault.Invalid, "invalid size %q: a fraction needs a unit, as in 1.5G", s)
	case size < 0 || size == math.MaxInt64: // what an overflow gives on x86-64, and on arm64
		return 0, fault.New(fault.Invalid, "size %q is too large: it must be under 8EiB", s)
	}
	return size, nil
}

// FormatSize prints n with at most one decimal, as in 12B, 512MiB or 1.5GiB.
func FormatSize(n int64) string {
	text := units.CustomSize("%.1f%s", float64(n), 1024, []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"})
	return strings.Replace(text, ".0", "", 1)
}
