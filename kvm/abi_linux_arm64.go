package kvm

var (
	setIRQLine         = define("IRQ_LINE", in, 0x61, 8)
	getEvents          = define("GET_VCPU_EVENTS", out, 0x9f, 64)
	setEvents          = define("SET_VCPU_EVENTS", in, 0xa0, 64)
	getOneReg          = define("GET_ONE_REG", in, 0xab, 16)
	setOneReg          = define("SET_ONE_REG", in, 0xac, 16)
	initVCPU           = define("ARM_VCPU_INIT", in, 0xae, 32)
	getPreferredTarget = define("ARM_PREFERRED_TARGET", out, 0xaf, 32)
	getRegList         = define("GET_REG_LIST", inOut, 0xb0, 8)
	createDevice       = define("CREATE_DEVICE", inOut, 0xe0, 12)
	setDeviceAttr      = define("SET_DEVICE_ATTR", in, 0xe1, 24)
	getDeviceAttr      = define("GET_DEVICE_ATTR", in, 0xe2, 24)
)

const (
	capIPASize     = 165
	featurePSCI    = 1 << 2 // KVM_ARM_VCPU_PSCI_0_2
	mpStateStopped = 5
	irqTypeShared  = 1 << 24 // KVM_ARM_IRQ_TYPE_SPI

	// A register's id holds its size and its class.
	regSizeShift     = 52
	regClassMask     = 0x0fff0000
	regClassCache    = 0x00110000 // KVM_REG_ARM_DEMUX
	regClassSystem   = 0x00130000
	regClassFirmware = 0x00140000
	regClassServices = 0x00160000 // KVM_REG_ARM_FW_FEAT_BMAP

	regX0            = 0x6030000000100000
	regPC            = 0x6030000000100040
	regPSTATE        = 0x6030000000100042
	regMPIDR         = 0x603000000013c005
	regCacheSelector = 0x603000000013d000 // CSSELR_EL1
	regPhysicalCount = 0x603000000013df01 // KVM_REG_ARM_PTIMER_CNT
	regVirtualCount  = 0x603000000013df1a // KVM_REG_ARM_TIMER_CNT

	// Where the pointer is in struct kvm_one_reg and struct kvm_device_attr.
	oneRegAddress = 8
	attrAddress   = 16

	deviceGICv3   = 7
	deviceFDField = 4 // in struct kvm_create_device

	// Groups of the GIC's attributes, and some of their members.
	gicAddresses      = 0
	gicDistributor    = 1
	gicInterruptCount = 3
	gicControl        = 4
	gicRedistributor  = 5
	gicCPUInterface   = 6
	gicLineLevels     = 7

	addressOfDistributor    = 2
	addressOfRedistributors = 3
	controlInit             = 0
)
