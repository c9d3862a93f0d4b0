package hostmem

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Available returns the bytes that the system can hand out without swapping.
func Available() (int64, error) {
	total, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0, fmt.Errorf("read hw.memsize: %w", err)
	}
	percent, err := unix.SysctlUint32("kern.memorystatus_level")
	if err != nil {
		return 0, fmt.Errorf("read kern.memorystatus_level: %w", err)
	}
	return int64(total / 100 * uint64(percent)), nil
}
