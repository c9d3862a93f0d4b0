package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/u-root/u-root/pkg/mount"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	dataDevice  = "/dev/vda"
	imageDevice = "/dev/vdb"

	dataDir       = "/data"
	workspaceDir  = dataDir + "/workspace"
	containersDir = dataDir + "/containers" // ID/record, ID/upper, ID/work, ID/log and ID/docker
	baselineDir   = dataDir + "/baseline"
	baselineLink  = dataDir + "/baseline-of" // points at the copied folder, as the main container sees it
)

func containerDir(id string) string { return containersDir + "/" + id }

func imageDir(slot int) string { return "/images/" + strconv.Itoa(slot) }

func mountData() error {
	// With discard the host gets back the space of deleted files. Prefetching would read every block group.
	const options = "discard,no_prefetch_block_bitmaps"
	if _, err := mount.Mount(dataDevice, dataDir, "ext4", options, unix.MS_NOATIME); err != nil {
		return fault.New(fault.Corrupt, "mounting the sandbox's disk: %w", err)
	}
	return create(directory(workspaceDir), directory(containersDir))
}

// mountImage makes a slot of the image disk a partition, and mounts that.
func mountImage(slot int) error {
	disk, err := os.Open(imageDevice)
	if err != nil {
		return err
	}
	defer disk.Close()
	partition, dir := slot+1, imageDir(slot)
	// The partition is there already if an earlier mount failed.
	err = addPartition(disk, partition, agentproto.SlotOffset(slot), agentproto.SlotSize)
	if err != nil && !errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("adding image slot %d: %w", slot, err)
	}
	if err := create(directory(dir)); err != nil {
		return err
	}
	if _, err := mount.Mount(imageDevice+strconv.Itoa(partition), dir, "erofs", "", unix.MS_RDONLY); err != nil {
		return fault.New(fault.Corrupt, "slot %d holds no usable image: %w", slot, err)
	}
	return nil
}

func onData(op string, f func(fd int) error) error {
	dir, err := os.Open(dataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := control(dir, f); err != nil {
		return &fs.PathError{Op: op, Path: "the sandbox's disk", Err: err}
	}
	return nil
}

// pendingWrites counts the bytes that are dirty or on their way to the disk.
func pendingWrites() (total int64, _ error) {
	info, err := os.ReadFile("/proc/meminfo")
	for line := range strings.Lines(string(info)) {
		if words := strings.Fields(line); len(words) > 1 && (words[0] == "Dirty:" || words[0] == "Writeback:") {
			kibibytes, _ := strconv.ParseInt(words[1], 10, 64) // the kernel wrote it
			total += kibibytes << 10
		}
	}
	return total, err
}

// freezeData leaves the disk as an unmount would, but cannot fail because something is still open.
func freezeData() error {
	const freeze = 0xc0045877 // FIFREEZE in linux/fs.h
	return onData("freeze", func(fd int) error { return unix.IoctlSetInt(fd, freeze, 0) })
}
