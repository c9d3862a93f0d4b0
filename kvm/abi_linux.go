package kvm

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

var le = binary.LittleEndian

// request is an ioctl of <linux/kvm.h>. A test holds each one to that header.
type request struct {
	name string
	code uint32
}

func (r request) size() int { return int(r.code >> 16 & 0x3fff) }

// The directions of <asm-generic/ioctl.h>.
const (
	none = iota
	in
	out
	inOut
)

func define(name string, direction, number, size uint32) request {
	return request{"KVM_" + name, direction<<30 | size<<16 | 0xae<<8 | number}
}

var (
	getAPIVersion   = define("GET_API_VERSION", none, 0x00, 0)
	createVM        = define("CREATE_VM", none, 0x01, 0)
	checkExtension  = define("CHECK_EXTENSION", none, 0x03, 0)
	getVCPUMmapSize = define("GET_VCPU_MMAP_SIZE", none, 0x04, 0)
	createVCPU      = define("CREATE_VCPU", none, 0x41, 0)
	getDirtyLog     = define("GET_DIRTY_LOG", in, 0x42, 16)
	setMemoryRegion = define("SET_USER_MEMORY_REGION", in, 0x46, 32)
	setIRQFD        = define("IRQFD", in, 0x76, 32)
	setIOEventFD    = define("IOEVENTFD", in, 0x79, 64)
	runVCPU         = define("RUN", none, 0x80, 0)
	setSignalMask   = define("SET_SIGNAL_MASK", in, 0x8b, 4)
	getMPState      = define("GET_MP_STATE", out, 0x98, 4)
	setMPState      = define("SET_MP_STATE", in, 0x99, 4)
	getStatsFD      = define("GET_STATS_FD", none, 0xce, 0)
	preFaultMemory  = define("PRE_FAULT_MEMORY", inOut, 0xd5, 64)
)

const (
	apiVersion  = 12
	memLogDirty = 1 // KVM_MEM_LOG_DIRTY_PAGES
	memReadOnly = 2 // KVM_MEM_READONLY

	capPreFault = 236 // KVM_CAP_PRE_FAULT_MEMORY, from Linux 6.11

	// Offsets in struct kvm_stats_header, and then in struct kvm_stats_desc.
	statsNameSize = 4
	statsCount    = 8
	statsFirst    = 16
	statsData     = 20
	statsOffset   = 8
	statsName     = 16

	// Offsets in struct kvm_run.
	runImmediateExit = 1
	runExitReason    = 8
	runExit          = 32

	exitIO          = 2
	exitMMIO        = 6
	exitShutdown    = 8
	exitSystemEvent = 24

	eventShutdown = 1 // KVM_SYSTEM_EVENT_SHUTDOWN
)

func (r request) on(b *space.Batch, fd, arg space.Arg) space.Result {
	return b.Call(r.name, unix.SYS_IOCTL, fd, space.Int(r.code), arg)
}

func (r request) try(b *space.Batch, fd, arg space.Arg) space.Result {
	return b.Try(r.name, unix.SYS_IOCTL, fd, space.Int(r.code), arg)
}

// read appends a call that fills a buffer of the request's own size.
func (r request) read(b *space.Batch, fd space.Arg) space.Buffer {
	buffer := b.Reserve(r.size())
	r.on(b, fd, buffer)
	return buffer
}

// list appends a call that fills in a list, which starts with its count, of at most limit entries.
func (r request) list(b *space.Batch, fd space.Arg, limit, entrySize int) space.Buffer {
	buffer := b.Reserve(r.size() + limit*entrySize)
	le.PutUint32(b.Bytes(buffer), uint32(limit))
	r.on(b, fd, buffer)
	return buffer
}

// write appends a call whose argument starts with these words, and is zero after them.
func (r request) write(b *space.Batch, fd space.Arg, words ...uint64) space.Result {
	padded := make([]uint64, max(len(words), (r.size()+7)/8))
	copy(padded, words)
	return r.on(b, fd, b.Words(padded...))
}

// pair packs two neighbouring 32-bit fields into one word.
func pair(first, second uint32) uint64 { return uint64(first) | uint64(second)<<32 }
