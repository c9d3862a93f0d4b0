package doctor

import (
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// checkCreation times the one step of a fork that some kernels make slower than all the rest.
func checkCreation() Check {
	// The lock that makes it slow is quick again for a moment after each use.
	const createVM, pause = 0xae01, 50 * time.Millisecond
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return failed(creationCheck, err)
	}
	defer device.Close()
	took := make([]time.Duration, 3)
	for i := range took {
		time.Sleep(pause)
		start := time.Now()
		vm, err := unix.IoctlRetInt(int(device.Fd()), createVM)
		if took[i] = time.Since(start); err == unix.EINTR {
			continue
		} else if err != nil {
			return failed(creationCheck, fault.New(fault.Unavailable, "KVM cannot create a VM: %w", err))
		}
		defer unix.Close(vm)
	}
	slices.Sort(took)
	return judgeCreation(took[1])
}
