package hvf

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// fakeRegisters is all that a guest can change in a CPU.
type fakeRegisters struct {
	general     [35]uint64
	vectors     [32][16]byte
	system, icc map[uintptr]uint64
}

const (
	fakePC          = 31
	fakeResetSCTLR  = 0x30900180
	fakeMatrixField = 0xf << 24
)

type fakeCPU struct {
	fakeRegisters
	index, thread      int
	identity           map[uintptr]uint64
	hasAffinity        bool
	interfaceWrites    int
	timerOffset        uint64
	timerMasked        bool
	pending            uintptr // private interrupts
	running, destroyed bool
	exit               [4]uint64

	kicks   chan struct{}
	program chan *instruction
	current *instruction
}

// instruction is one step of a guest. It returns the exit that it causes, or nil once it is done.
type instruction struct {
	execute func(*fakeVM, *fakeCPU) *fakeExit
	pc      uint64
	exits   int
	done    chan struct{} // closed when the CPU goes on past it
}

type fakeExit struct {
	reason, syndrome, address uint64
	advanced                  bool // the CPU has stepped past the instruction itself
}

var iccOrder = []uintptr{0xc665, 0xc664, 0xc230, 0xc643, 0xc663, 0xc644, 0xc648, 0xc666, 0xc667}

func (c *fakeCPU) resetInterface() {
	c.icc, c.interfaceWrites = map[uintptr]uint64{}, 0
	for _, id := range iccOrder {
		c.icc[id] = 0
	}
}

func (m *fakeMac) newCPU() *fakeCPU {
	const breakpoints, watchpoints = 6, 4
	c := &fakeCPU{
		index:   len(m.vm.cpus),
		thread:  unix.Gettid(),
		kicks:   make(chan struct{}, 1),
		program: make(chan *instruction),
	}
	c.identity = map[uintptr]uint64{
		0xc000: m.chip,
		0xc005: 0,
		0xc020: 0x11,
		0xc021: 2<<24 | 0x21,
		0xc028: (breakpoints-1)<<12 | (watchpoints-1)<<20 | 6,
		0xc029: 0,
		0xc030: 0x120,
		0xc031: 0x11,
		0xc038: 2,
		0xc039: 0x1000,
		0xc03a: 0x11,
	}
	c.system = map[uintptr]uint64{0xc080: fakeResetSCTLR}
	for _, id := range []uintptr{
		0xc081, 0xc082, 0xc100, 0xc101, 0xc102, 0xc510, 0xc518, 0xd000, 0xc200, 0xc201, 0xc208, 0xe208, 0xc288, 0xc289,
		0xc290, 0xc300,
		0xc3a0, 0xc600, 0xc108, 0xc109, 0xc10a, 0xc10b, 0xc110, 0xc111, 0xc112, 0xc113, 0xc118, 0xc119, 0xc681, 0xc684,
		0xde82, 0xde83,
		0xc708, 0xdf19, 0xdf1a, 0xdf11, 0xdf12, 0x8010, 0x8012,
	} {
		c.system[id] = 0
	}
	if m.version >= "15.2" {
		c.system[0xc687], c.system[0xde87] = 0, 0
	}
	for n := range uintptr(breakpoints) {
		if c.system[0x8004+8*n], c.system[0x8005+8*n] = 0, 0; n < watchpoints {
			c.system[0x8006+8*n], c.system[0x8007+8*n] = 0, 0
		}
	}
	c.resetInterface()
	return c
}

const firstFakeCPU = 100

func (v *fakeVM) cpu(id uintptr) *fakeCPU {
	demand(id-firstFakeCPU < uintptr(len(v.cpus)) && !v.cpus[id-firstFakeCPU].destroyed, "no such vCPU")
	return v.cpus[id-firstFakeCPU]
}

func (m *fakeMac) cpuCall(name string, args []uintptr) {
	v := m.vm
	switch name {
	case "hv_vcpu_create":
		demand(args[2] == 0 && !v.hasRun, "takes no configuration, and comes before any run")
		demand(
			!slices.ContainsFunc(v.cpus, func(c *fakeCPU) bool { return c.thread == unix.Gettid() }),
			"a thread has one vCPU",
		)
		demand(len(v.cpus) == 0 || v.cpus[len(v.cpus)-1].hasAffinity, "the last vCPU has no MPIDR yet")
		c := m.newCPU()
		v.cpus = append(v.cpus, c)
		// unsafe: as in C, results and arrays are passed by raw address.
		*at[uint64](args[0]), *at[unsafe.Pointer](args[1]) = uint64(firstFakeCPU+c.index), unsafe.Pointer(&c.exit)
		return
	case "hv_vcpus_exit":
		for _, id := range unsafe.Slice(at[uintptr](args[0]), args[1]) {
			select {
			case v.cpu(id).kicks <- struct{}{}:
			default:
			}
		}
		return
	}
	c := v.cpu(args[0])
	demand(c.thread == unix.Gettid(), "called from another thread than the vCPU's own")
	switch name {
	case "hv_vcpu_destroy":
		c.destroyed = true
	case "hv_vcpu_run":
		m.run(c)
	case "hv_vcpu_set_vtimer_offset":
		c.timerOffset = uint64(args[1])
	case "hv_vcpu_set_vtimer_mask":
		c.timerMasked = args[1] != 0
	case "hv_gic_set_redistributor_reg":
		demand(v.gic != nil && args[1] == 0x10200, "not GICR_ISPENDR0")
		c.pending |= args[2]
	case "hv_gic_get_redistributor_base":
		demand(v.gic != nil && c.hasAffinity, "needs a GIC and an MPIDR")
		*at[uint64](args[1]) = uint64(v.gic.redistributor) + uint64(c.index)<<17
	default:
		m.registerCall(c, name, args[1], args[2])
	}
}

func (m *fakeMac) registerCall(c *fakeCPU, name string, id, arg uintptr) {
	switch name {
	case "hv_vcpu_get_reg":
		demand(id < 35, "no such register")
		*at[uint64](arg) = c.general[id]
	case "hv_vcpu_set_reg":
		demand(id < 35, "no such register")
		c.general[id] = uint64(arg)
	case "hv_vcpu_get_simd_fp_reg":
		demand(id < 32 && arg%16 == 0, "no such register, or an unaligned result")
		*at[[16]byte](arg) = c.vectors[id]
	case "hv_vcpu_set_simd_fp_reg":
		demand(id < 32, "no such register")
		if c.vectors[id] = *at[[16]byte](arg); m.narrow {
			clear(c.vectors[id][8:])
		}
	case "hv_vcpu_get_sys_reg":
		*at[uint64](arg) = c.holderOf(id)[id]
	case "hv_vcpu_set_sys_reg":
		_, isIdentity := c.identity[id]
		demand(!isIdentity || !m.vm.hasRun, "a CPU's identity is fixed by the first run")
		if id == 0xc005 {
			demand(int(arg&0xff+arg>>8&0xff*16) == c.index && arg&0xff < 16, "the affinity is out of order")
			c.hasAffinity = true
		}
		c.holderOf(id)[id] = uint64(arg)
	case "hv_gic_get_icc_reg":
		demand(m.vm.gic != nil && slices.Contains(iccOrder, id), "no such register")
		*at[uint64](arg) = c.icc[id]
	case "hv_gic_set_icc_reg":
		demand(m.vm.gic != nil && slices.Index(iccOrder, id) >= c.interfaceWrites, "no such register, or out of order")
		c.icc[id], c.interfaceWrites = uint64(arg), slices.Index(iccOrder, id)+1
	default:
		demand(false, "not imitated")
	}
}

func (c *fakeCPU) holderOf(id uintptr) map[uintptr]uint64 {
	for _, holder := range []map[uintptr]uint64{c.identity, c.system} {
		if _, has := holder[id]; has {
			return holder
		}
	}
	panic(refusal{status: hvBadArgument})
}

// run executes the test's instructions until one of them exits or a kick comes. Needs m.mu.
func (m *fakeMac) run(c *fakeCPU) {
	v := m.vm
	demand(c.identity[0xc021]&fakeMatrixField == 0, "SME is not hidden")
	demand(v.gic != nil && len(v.mappings) > 0, "there is no GIC or no RAM")
	for _, other := range v.cpus {
		demand(other.timerOffset == c.timerOffset && c.timerOffset != 0, "the vCPUs' clocks are unset or differ")
	}
	v.hasRun, c.running = true, true
	defer func() { c.running = false }()
	for {
		if i := c.current; i != nil && c.general[fakePC] != i.pc {
			demand(c.general[fakePC] == i.pc+4, "the PC moved from %#x to %#x", i.pc, c.general[fakePC])
			c.current = nil
			close(i.done)
		}
		if c.current == nil && !m.fetch(c) {
			c.exit = [4]uint64{0, 0xbad, 0xbad, 0xbad}
			return
		}
		exit := c.current.execute(v, c)
		if exit == nil || exit.advanced {
			c.general[fakePC] += 4
		}
		if exit != nil {
			c.current.exits++
			c.exit = [4]uint64{0xbad<<32 | exit.reason, exit.syndrome, 0xbad, exit.address}
			select {
			case <-c.kicks: // a kick that races with another exit is lost
			default:
			}
			return
		}
	}
}

// fetch sleeps as an idle guest does. It returns false after a kick.
func (m *fakeMac) fetch(c *fakeCPU) bool {
	if pc := c.general[fakePC]; m.code != nil {
		c.current = &instruction{execute: m.code(pc), pc: pc, done: make(chan struct{})}
		return true
	}
	var next *instruction
	m.mu.Unlock()
	select {
	case <-c.kicks:
	case next = <-c.program:
	}
	m.mu.Lock()
	if c.current = next; next != nil {
		next.pc = c.general[fakePC]
	}
	return next != nil
}
