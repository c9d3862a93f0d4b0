package hv

// Where arm64 back ends put the GICv3. Line n of a VM is its shared interrupt n.
const (
	GICDistributor        = 0x08000000
	GICDistributorSize    = 64 << 10
	GICRedistributors     = 0x0a000000
	GICRedistributorSize  = 128 << 10 // of one vCPU's
	GICRedistributorsRoom = 32 << 20  // holds nothing else, as macOS claims all of it
	GICFirstShared        = 32        // the INTID of line 0
	GICLines              = 32
)

// StartPSTATE is how an arm64 CPU starts: at EL1, with all interrupts masked.
const StartPSTATE = 0x3c5

// Affinity is the address of an arm64 vCPU in its MPIDR. A GICv3 reaches 16 CPUs per cluster.
func Affinity(cpu int) uint64 { return uint64(cpu/16<<8 | cpu%16) }
