package kvm

var (
	getMSRIndexList   = define("GET_MSR_INDEX_LIST", inOut, 0x02, 4)
	getSupportedCPUID = define("GET_SUPPORTED_CPUID", inOut, 0x05, 8)
	setGSIRouting     = define("SET_GSI_ROUTING", in, 0x6a, 8)
	setClock          = define("SET_CLOCK", in, 0x7b, 48)
	getClock          = define("GET_CLOCK", out, 0x7c, 48)
	getRegs           = define("GET_REGS", out, 0x81, 144)
	setRegs           = define("SET_REGS", in, 0x82, 144)
	getSregs          = define("GET_SREGS", out, 0x83, 312)
	setSregs          = define("SET_SREGS", in, 0x84, 312)
	getMSRs           = define("GET_MSRS", inOut, 0x88, 8)
	setMSRs           = define("SET_MSRS", in, 0x89, 8)
	getLAPIC          = define("GET_LAPIC", out, 0x8e, 1024)
	setLAPIC          = define("SET_LAPIC", in, 0x8f, 1024)
	setCPUID          = define("SET_CPUID2", in, 0x90, 8)
	getEvents         = define("GET_VCPU_EVENTS", out, 0x9f, 64)
	setEvents         = define("SET_VCPU_EVENTS", in, 0xa0, 64)
	getDebugRegs      = define("GET_DEBUGREGS", out, 0xa1, 128)
	setDebugRegs      = define("SET_DEBUGREGS", in, 0xa2, 128)
	setTSCKHz         = define("SET_TSC_KHZ", none, 0xa2, 0)
	getTSCKHz         = define("GET_TSC_KHZ", none, 0xa3, 0)
	enableCap         = define("ENABLE_CAP", in, 0xa3, 104)
	getXSAVE          = define("GET_XSAVE", out, 0xa4, 4096) // enough, as AMX is never offered
	setXSAVE          = define("SET_XSAVE", in, 0xa5, 4096)
	signalMSI         = define("SIGNAL_MSI", in, 0xa5, 32)
	getXCRs           = define("GET_XCRS", out, 0xa6, 392)
	setXCRs           = define("SET_XCRS", in, 0xa7, 392)
)

const (
	capTSCControl   = 60
	capSplitIRQChip = 121
	capPMU          = 212
	pmuDisable      = 1
	routeMSI        = 2 // KVM_IRQ_ROUTING_MSI

	cpuidEntrySize = 40 // struct kvm_cpuid_entry2
	msrEntrySize   = 16 // struct kvm_msr_entry

	// Offsets in struct kvm_regs.
	regsRSI    = 32
	regsRIP    = 128
	regsRFLAGS = 136

	// Offsets in struct kvm_sregs, which starts with CS, DS, ES, FS, GS, SS, TR and LDT.
	segmentSize   = 24
	sregsGDT      = 192
	sregsCR0      = 224
	sregsCR3      = 240
	sregsCR4      = 248
	sregsEFER     = 264
	sregsAPICBase = 272

	// In struct kvm_vcpu_events.
	eventsFlags           = 20
	eventsValidNMIPending = 1

	msrTSC         = 0x10
	msrTSCDeadline = 0x6e0
)
