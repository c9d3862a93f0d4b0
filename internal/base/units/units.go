// Package units parses and prints sizes in bytes. It holds no locks.
package units

import (
	"math"
	"math/big"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const prefixes = "KMGTPE"

// ParseSize reads a size such as 2G, 512M, 1.5GiB or 4096. As in Docker, every
// unit is a power of 1024 and case does not matter.
func ParseSize(s string) (int64, error) {
	text := strings.TrimSpace(s)
	unit := strings.TrimLeft(text, "0123456789.")
	number := text[:len(text)-len(unit)]
	shift, known := unitShift(strings.ToUpper(strings.TrimSpace(unit)))
	value, isNumber := new(big.Rat).SetString(number)
	if !known || !isNumber {
		return 0, fault.New(fault.Invalid, "invalid size %q: use a number and a unit, such as 512M, 2G or 1.5GiB", s)
	}
	if shift == 0 && !value.IsInt() {
		return 0, fault.New(fault.Invalid, "invalid size %q: a fraction needs a unit, as in 1.5G", s)
	}
	size := new(big.Int).Lsh(value.Num(), uint(shift))
	if !size.Quo(size, value.Denom()).IsInt64() {
		return 0, fault.New(fault.Invalid, "size %q is too large: it must be under 8EiB", s)
	}
	return size.Int64(), nil
}

func unitShift(unit string) (shift int, known bool) {
	if unit == "" || unit == "B" {
		return 0, true
	}
	i, rest := strings.IndexByte(prefixes, unit[0]), unit[1:]
	return 10 * (i + 1), i >= 0 && (rest == "" || rest == "B" || rest == "I" || rest == "IB")
}

// FormatSize prints n with at most one decimal, as in 12B, 512MiB or 1.5GiB.
func FormatSize(n int64) string {
	value, unit := float64(n), "B"
	for i := 0; math.Abs(value) >= 1023.95; i++ {
		value, unit = value/1024, prefixes[i:i+1]+"iB"
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + unit
}
