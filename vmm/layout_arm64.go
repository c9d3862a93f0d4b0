package vmm

import "github.com/kosa8-vmm/kosa8/internal/machine/hv"

// Guest physical addresses and interrupt lines of the arm64 machine. The GIC's are in package hv.
const (
	serialBase = hv.GICRedistributors + hv.GICRedistributorsRoom
	virtioBase = serialBase + 64<<10

	// The guest is not told that the first 64 KiB are RAM, so that it can map its VMGenID. It maps
	// it uncached, and still sees each new one, as that is written before the VM first touches it.
	ramBase           = 2 << 30
	generationAddress = ramBase
	treeAddress       = ramBase + 64<<10
	kernelFloor       = ramBase + 2<<20

	serialLine      = 0
	generationLine  = 1
	firstVirtioLine = 2
)

// No back end saves the registers of SME or SVE. No device needs bounce buffers or contiguous memory.
const baseCmdline = "console=ttyS0 quiet panic=-1 arm64.nosme arm64.nosve swiotlb=noforce cma=0"

// There is no register mirror: the guest would read it uncached, and miss the devices' writes.
var mirrorRegion hv.Region

func mirrorAddress(int) uint64 { return 0 }

func ramRegions(size int64) []hv.Region { return []hv.Region{{Address: ramBase, Size: size}} }

// platformWrite has nothing to do, as power goes through PSCI, which the back end answers.
func (*board) platformWrite(uint64, byte) (park bool) { return false }
