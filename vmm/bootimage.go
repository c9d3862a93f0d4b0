package vmm

import (
	"io"
	"os"
	"strings"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// bootImage is what goes into a new machine's RAM.
type bootImage struct {
	kernel
	initramfs []byte
	cmdline   string
}

// segment is part of a kernel, and where it goes.
type segment struct {
	address uint64
	data    []byte
}

const maxCmdline = 2047

const moreMemory = "give the machine more memory"

func readBootImage(config Config, s shape) (*bootImage, error) {
	image := &bootImage{cmdline: strings.TrimSpace(baseCmdline + " " + config.Cmdline)}
	if len(image.cmdline) > maxCmdline || strings.ContainsRune(image.cmdline, 0) {
		return nil, fault.New(fault.Invalid, "the kernel command line must have at most %d bytes, and no NUL",
			maxCmdline-len(baseCmdline)-1)
	}
	low := ramRegions(s.Memory)[0]
	limit := low.Size
	data, err := readBootFile("kernel", config.Kernel, limit)
	if err != nil {
		return nil, err
	}
	if image.kernel, err = parseKernel(data); err != nil {
		return nil, fault.New(fault.Invalid, "kernel %q: %w", config.Kernel, err)
	}
	if config.Initramfs != "" {
		if image.initramfs, err = readBootFile("initramfs", config.Initramfs, limit); err != nil {
			return nil, err
		}
	}
	if needed := image.initramfsAddress() + uint64(len(image.initramfs)) - low.Address; needed > uint64(limit) {
		return nil, fault.New(fault.Invalid, "the kernel and initramfs need more than %d MiB, and have %d MiB; %s",
			needed>>20, limit>>20, moreMemory)
	}
	return image, nil
}

func (i *bootImage) initramfsAddress() uint64 { return (i.end + 2<<20 - 1) &^ (2<<20 - 1) }

func readBootFile(kind, path string, limit int64) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hang us
	if err != nil {
		return nil, fault.New(fault.Invalid, "cannot read the %s: %w", kind, err)
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fault.New(fault.Invalid, "%s %q is not a regular file", kind, path)
	case info.Size() > limit:
		return nil, fault.New(fault.Invalid, "%s %q has %d MiB, and only %d MiB of memory can hold it; %s",
			kind, path, info.Size()>>20, limit>>20, moreMemory)
	}
	data := make([]byte, info.Size())
	if _, err := io.ReadFull(file, data); err != nil {
		return nil, fault.New(fault.Invalid, "cannot read %s %q: %w", kind, path, err)
	}
	return data, nil
}

func (b *board) writeAll(segments ...segment) error {
	for _, s := range segments {
		if err := b.memory.write(s.address, s.data); err != nil {
			return err
		}
	}
	return nil
}
