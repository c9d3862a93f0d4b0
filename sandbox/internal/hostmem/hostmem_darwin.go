package hostmem

import (
	"os"

	"golang.org/x/sys/unix"
)

// Available returns the bytes that the system can hand out without swapping.
func Available() (int64, error) { return spareOnAMac(unix.SysctlUint32, int64(os.Getpagesize())) }
