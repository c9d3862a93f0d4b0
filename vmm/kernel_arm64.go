package vmm

import (
	"github.com/kosa8-vmm/kosa8/internal/machine/armboot"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// kernel is an arm64 kernel.
type kernel struct {
	code       segment
	end        uint64
	standalone bool // never, on arm64
}

func parseKernel(data []byte) (kernel, error) {
	image, err := armboot.ParseImage(data)
	start := kernelFloor + image.Offset
	return kernel{code: segment{start, image.Data}, end: start + image.Size}, err
}

func (i *bootImage) load(b *board) (hv.Entry, error) {
	described := armboot.Machine{
		CPUs: b.shape.CPUs, Cmdline: i.cmdline,
		RAM:        armboot.Range{Address: treeAddress, Size: uint64(b.shape.Memory) - (treeAddress - ramBase)},
		Initramfs:  armboot.Range{Address: i.initramfsAddress(), Size: uint64(len(i.initramfs))},
		Serial:     armboot.Device{Address: serialBase, Line: serialLine},
		Generation: armboot.Device{Address: generationAddress, Line: generationLine},
	}
	for n := range b.virtio {
		described.Virtio = append(described.Virtio, armboot.Device{Address: virtioAddress(n), Line: virtioLine(n)})
	}
	tree, err := described.Tree()
	if err != nil {
		return hv.Entry{}, err
	}
	entry := hv.Entry{PC: i.code.address, Arg: treeAddress, CodeSize: uint64(len(i.code.data))}
	return entry, b.writeAll(segment{treeAddress, tree}, i.code, segment{i.initramfsAddress(), i.initramfs})
}
