package guest

import (
	"context"
	"io"
	"os"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/devices"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	internal "github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// Disks returns the first two disks of a machine that boots from b. One is data, a new disk that Disks formats to hold
// all that the guest writes. The other is read-only, and holds the bundle's BusyBox image.
func Disks(ctx context.Context, b *bundle.Bundle, data *cow.Disk) ([]devices.Disk, error) {
	root, err := convert(ctx, "oci-archive:"+b.BuiltinImage())
	if err != nil {
		return nil, err
	}
	images := devices.Disk{ReadOnly: imageDisk(root), Size: internal.ImageOffset(1), Protected: true}
	return []devices.Disk{{Writable: data}, images}, ext4.Format(data, data.Size())
}

// convert returns a small image as a file system. Keeping it in memory leaves the caller nothing to close.
func convert(ctx context.Context, ref string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "kosa8-image-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	store, err := image.Open(dir, "")
	if err != nil {
		return nil, err
	}
	converted, err := store.Get(ctx, ref, image.Options{})
	if err != nil {
		return nil, err
	}
	file, err := store.Open(converted.Digest)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.NewSectionReader(file, 0, file.Size))
}

// imageDisk has a file system in its first slot, and zeros elsewhere.
type imageDisk []byte

func (d imageDisk) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	at := offset - internal.ImageOffset(0)
	copy(p[min(max(-at, 0), int64(len(p))):], d[min(max(at, 0), int64(len(d))):])
	return len(p), nil
}
