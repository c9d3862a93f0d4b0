package hvf

import (
	"fmt"
	"strings"
)

// function is a C function that we call, as an index in functionNames.
type function int

var functionNames []string

func declare(name string) function {
	functionNames = append(functionNames, name)
	return function(len(functionNames) - 1)
}

var (
	vmCreate                   = declare("hv_vm_create")
	vmDestroy                  = declare("hv_vm_destroy")
	vmMaxVCPUs                 = declare("hv_vm_get_max_vcpu_count")
	vmMap                      = declare("hv_vm_map")
	vmUnmap                    = declare("hv_vm_unmap")
	vmProtect                  = declare("hv_vm_protect")
	vmConfigCreate             = declare("hv_vm_config_create")
	vmConfigSetAddressBits     = declare("hv_vm_config_set_ipa_size")
	vmMaxAddressBits           = declare("hv_vm_config_get_max_ipa_size")
	vcpuCreate                 = declare("hv_vcpu_create")
	vcpuDestroy                = declare("hv_vcpu_destroy")
	vcpuRun                    = declare("hv_vcpu_run")
	vcpusExit                  = declare("hv_vcpus_exit")
	getRegister                = declare("hv_vcpu_get_reg")
	setRegister                = declare("hv_vcpu_set_reg")
	getSystemRegister          = declare("hv_vcpu_get_sys_reg")
	setSystemRegister          = declare("hv_vcpu_set_sys_reg")
	getVectorRegister          = declare("hv_vcpu_get_simd_fp_reg")
	setVectorRegister          = declare("hv_vcpu_set_simd_fp_reg")
	setTimerMask               = declare("hv_vcpu_set_vtimer_mask")
	setTimerOffset             = declare("hv_vcpu_set_vtimer_offset")
	gicConfigCreate            = declare("hv_gic_config_create")
	gicConfigSetDistributor    = declare("hv_gic_config_set_distributor_base")
	gicConfigSetRedistributors = declare("hv_gic_config_set_redistributor_base")
	gicCreate                  = declare("hv_gic_create")
	gicRedistributorsSize      = declare("hv_gic_get_redistributor_region_size")
	gicRedistributorOf         = declare("hv_gic_get_redistributor_base")
	gicSetLine                 = declare("hv_gic_set_spi")
	gicSetRedistributor        = declare("hv_gic_set_redistributor_reg")
	gicStateCreate             = declare("hv_gic_state_create")
	gicStateSize               = declare("hv_gic_state_get_size")
	gicStateData               = declare("hv_gic_state_get_data")
	gicSetState                = declare("hv_gic_set_state")
	getInterfaceRegister       = declare("hv_gic_get_icc_reg")
	setInterfaceRegister       = declare("hv_gic_set_icc_reg")
	release                    = declare("os_release")
	absoluteTime               = declare("mach_absolute_time")
	timebaseInfo               = declare("mach_timebase_info")
	invalidateInstructions     = declare("sys_icache_invalidate")
)

func libraryOf(name string) string {
	if strings.HasPrefix(name, "hv_") {
		return "/System/Library/Frameworks/Hypervisor.framework/Hypervisor"
	}
	return "/usr/lib/libSystem.B.dylib"
}

// status is an hv_return_t other than success.
type status uint32

const (
	statusBase        status = 0xfae94000
	statusBadArgument        = statusBase + 3
	statusNoResources        = statusBase + 5
	statusDenied             = statusBase + 7
	statusUnsupported        = statusBase + 15
)

var statusNames = map[status]string{
	1: "ERROR", 2: "BUSY", 3: "BAD_ARGUMENT", 4: "ILLEGAL_GUEST_STATE", 5: "NO_RESOURCES",
	6: "NO_DEVICE", 7: "DENIED", 8: "EXISTS", 15: "UNSUPPORTED",
}

func (s status) Error() string {
	if name, known := statusNames[s-statusBase]; known {
		return "HV_" + name
	}
	return fmt.Sprintf("error %#x", uint32(s))
}

const (
	pageSize           = 16 << 10
	defaultAddressBits = 36

	mayRead    = 1
	mayWrite   = 2
	mayExecute = 4
)

// exit is an hv_vcpu_exit_t. The framework owns it, and each run rewrites it.
type exit struct {
	reason   uint32
	_        uint32
	syndrome syndrome
	_        uint64 // the virtual address
	address  uint64
}

// Reasons for an exit.
const (
	exitCanceled = iota
	exitException
	exitTimer
	exitUnknown
)

// Values of hv_reg_t. X0 to X30 come first.
const (
	regPC        = 31
	regCPSR      = 34
	generalCount = 35
	vectorCount  = 32
)

// Values of hv_sys_reg_t.
const (
	sysMPIDR        = 0xc005
	sysFeatures1    = 0xc021 // ID_AA64PFR1_EL1
	sysDebugFeature = 0xc028 // ID_AA64DFR0_EL1
	sysControl      = 0xc080 // SCTLR_EL1
	sysTimerControl = 0xdf19 // CNTV_CTL_EL0
	sysBreakpoint   = 0x8004 // a value and a control register, and the next pair 8 further on
	sysWatchpoint   = 0x8006
)
