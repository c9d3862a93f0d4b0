// Package extent describes ranges of bytes. It holds no locks.
package extent

// Extent is a range of bytes.
type Extent struct{ Offset, Length int64 }

// Append adds a range to a list, and joins it to the last one if they touch.
func Append(list []Extent, offset, length int64) []Extent {
	if last := len(list) - 1; last >= 0 && list[last].Offset+list[last].Length == offset {
		list[last].Length += length
		return list
	}
	return append(list, Extent{offset, length})
}
