package filemem

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// The host is asked which pages are private, but is not relied on alone.
const hostTracksPages = false

// macOS has no fixed limit.
func mappingLimit() int64 { return 1 << 20 }

// Locate implements space.Owner. No Host exists on macOS, where a back end uses a View.
func (m *Memory) Locate() (space.Host, uint64) { return nil, 0 }

// allocate is reached only if the folder is in RAM.
func allocate(*os.File, Extent) error { return errors.ErrUnsupported }

func advise([]byte)          {}
func preferHugePages([]byte) {}
func dropPrivate([]byte)     {}
func isInRAM(string) bool    { return false }

func createNameless(dir string) (*os.File, error) {
	return openAndRemove(tempName(dir), os.O_CREATE|os.O_EXCL)
}

func cloneNameless(dir string, from *os.File) (*os.File, error) {
	path := tempName(dir)
	if err := unix.Fclonefileat(int(from.Fd()), unix.AT_FDCWD, path, 0); err != nil {
		return nil, err
	}
	return openAndRemove(path, 0)
}

func punch(file *os.File, e Extent) error {
	// struct fpunchhole (sys/fcntl.h) has the layout of the start of struct fstore.
	return unix.FcntlFstore(file.Fd(), unix.F_PUNCHHOLE, &unix.Fstore_t{Offset: e.Offset, Length: e.Length})
}
