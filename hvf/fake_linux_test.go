package hvf

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// fakeMac imitates the C side of Hypervisor.framework. It spells out its own constants, so that a
// wrong one in the package shows. A call that breaks a rule fails the test.
type fakeMac struct {
	t testing.TB

	// Set before use.
	version  string
	chip     uint64               // the MIDR
	refuse   map[string]uintptr   // functions that fail, with their status
	missing  string               // a function that does not exist
	gicImage string               // the kind of GIC state that this release reads and writes
	narrow   bool                 // vectors lose their upper half, as they would without the stub
	code     func(pc uint64) step // if set, the guest runs this in place of the test's instructions

	mu       sync.Mutex
	names    []string // by address, less one
	now      uint64
	objects  map[uintptr]*fakeObject
	handles  uintptr
	vm       *fakeVM
	flushed  int
	unmapped uintptr // bytes
	calls    int
	failAt   int // the call that finds no resources, counted from 1
}

type fakeObject struct {
	kind                       string
	addressBits                uintptr
	distributor, redistributor uintptr
	image                      []byte
}

type fakeVM struct {
	addressBits uintptr
	gic         *fakeObject
	edges       [1020]byte // the GIC's whole state: how often each interrupt was raised
	raised      [1020]bool
	mappings    []fakeMapping
	writable    map[uintptr]bool // by page
	cpus        []*fakeCPU
	hasRun      bool
}

type fakeMapping struct{ host, guest, size uintptr }

const (
	fakePage        = 16384
	fakeStub        = 0x57ab
	hvError         = 0xfae94001
	hvBadArgument   = 0xfae94003
	hvNoResources   = 0xfae94005
	hvDenied        = 0xfae94007
	hvUnsupported   = 0xfae9400f
	undefinedUpper  = 0xdead << 32 // hv_return_t fills only half of X0
	frameworkPath   = "/System/Library/Frameworks/Hypervisor.framework/Hypervisor"
	systemPath      = "/usr/lib/libSystem.B.dylib"
	firstFakeHandle = 0x1000
)

func newFakeMac(t testing.TB) *fakeMac {
	m := &fakeMac{
		t:        t,
		version:  "15.1",
		chip:     0x610f0000,
		gicImage: "gic-15",
		now:      1 << 40,
		objects:  map[uintptr]*fakeObject{},
		handles:  firstFakeHandle,
	}
	t.Cleanup(func() {
		if m.vm != nil || len(m.objects) > 0 {
			t.Errorf("left behind: a VM (%t) and %d objects", m.vm != nil, len(m.objects))
		}
	})
	return m
}

func (m *fakeMac) host() host {
	return host{
		os:         "darwin",
		arch:       "arm64",
		version:    m.version,
		supported:  true,
		lookup:     m.lookup,
		invoke:     m.invoke,
		withVector: fakeStub,
	}
}

func (m *fakeMac) lookup(library, name string) (uintptr, error) {
	want := systemPath
	if name[:3] == "hv_" {
		want = frameworkPath
	}
	if _, known := fakeArguments[name]; !known || library != want || name == m.missing {
		return 0, errors.New("symbol not found")
	}
	m.names = append(m.names, name)
	return uintptr(len(m.names)), nil
}

var fakeArguments = map[string]int{
	"hv_vm_create":                         1,
	"hv_vm_destroy":                        0,
	"hv_vm_get_max_vcpu_count":             1,
	"hv_vm_map":                            4,
	"hv_vm_unmap":                          2,
	"hv_vm_protect":                        3,
	"hv_vm_config_create":                  0,
	"hv_vm_config_set_ipa_size":            2,
	"hv_vm_config_get_max_ipa_size":        1,
	"hv_vcpu_create":                       3,
	"hv_vcpu_destroy":                      1,
	"hv_vcpu_run":                          1,
	"hv_vcpus_exit":                        2,
	"hv_vcpu_get_reg":                      3,
	"hv_vcpu_set_reg":                      3,
	"hv_vcpu_get_sys_reg":                  3,
	"hv_vcpu_set_sys_reg":                  3,
	"hv_vcpu_get_simd_fp_reg":              3,
	"hv_vcpu_set_simd_fp_reg":              3,
	"hv_vcpu_set_vtimer_mask":              2,
	"hv_vcpu_set_vtimer_offset":            2,
	"hv_gic_config_create":                 0,
	"hv_gic_config_set_distributor_base":   2,
	"hv_gic_config_set_redistributor_base": 2,
	"hv_gic_create":                        1,
	"hv_gic_get_redistributor_region_size": 1,
	"hv_gic_get_redistributor_base":        2,
	"hv_gic_set_spi":                       2,
	"hv_gic_set_redistributor_reg":         3,
	"hv_gic_state_create":                  0,
	"hv_gic_state_get_size":                2,
	"hv_gic_state_get_data":                2,
	"hv_gic_set_state":                     2,
	"hv_gic_get_icc_reg":                   3,
	"hv_gic_set_icc_reg":                   3,
	"os_release":                           1,
	"mach_absolute_time":                   0,
	"mach_timebase_info":                   1,
	"sys_icache_invalidate":                2,
}

// at is how C sees a pointer argument. It arrives as a uintptr, so following it needs unsafe.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func bytesAt(address, length uintptr) []byte { return unsafe.Slice(at[byte](address), length) }

// refusal unwinds a call that returns an error.
type refusal struct {
	status uintptr
	broken string // the rule, if the caller is at fault
}

func demand(ok bool, rule string, args ...any) {
	if !ok {
		panic(refusal{hvBadArgument, fmt.Sprintf(rule, args...)})
	}
}

func (m *fakeMac) invoke(function uintptr, args ...uintptr) (result uintptr) {
	m.mu.Lock()
	defer m.mu.Unlock()
	throughStub := function == fakeStub
	if throughStub {
		function, args = args[3], args[:3]
	}
	name := m.names[function-1]
	defer func() {
		if r := recover(); r != nil {
			if result = undefinedUpper | r.(refusal).status; r.(refusal).broken != "" {
				m.t.Errorf("%s%#x: %s", name, args, r.(refusal).broken)
			}
		}
	}()
	demand(len(args) == fakeArguments[name], "wrong number of arguments")
	demand(throughStub == (name == "hv_vcpu_set_simd_fp_reg"), "a vector is passed in V0, and nothing else is")
	if value, returnsValue := m.valueCall(name, args); returnsValue {
		return value
	}
	if status := m.refuse[name]; status != 0 {
		return undefinedUpper | status
	}
	if releases := slices.Contains(
		[]string{"hv_vm_destroy", "hv_vcpu_destroy", "hv_vm_unmap", "hv_vcpus_exit"},
		name,
	); !releases {
		if m.calls++; m.calls == m.failAt {
			return undefinedUpper | hvNoResources
		}
	}
	if !m.processCall(name, args) {
		demand(m.vm != nil, "there is no VM")
		if !m.memoryCall(name, args) && !m.gicCall(name, args) {
			m.cpuCall(name, args)
		}
	}
	return undefinedUpper
}

func (m *fakeMac) newObject(object *fakeObject) uintptr {
	m.handles += 16
	m.objects[m.handles] = object
	return m.handles
}

func (m *fakeMac) object(handle uintptr, kind string) *fakeObject {
	demand(m.objects[handle] != nil && m.objects[handle].kind == kind, "not a live %s", kind)
	return m.objects[handle]
}

func (m *fakeMac) valueCall(name string, args []uintptr) (value uintptr, known bool) {
	switch name {
	case "hv_vm_config_create":
		value = m.newObject(&fakeObject{kind: "VM configuration", addressBits: 36})
	case "hv_gic_config_create":
		value = m.newObject(&fakeObject{kind: "GIC configuration"})
	case "hv_gic_state_create":
		demand(m.vm != nil && m.vm.gic != nil && !m.vm.isRunning(), "needs a GIC, and all vCPUs stopped")
		value = m.newObject(
			&fakeObject{
				kind:  "GIC state",
				image: append(fmt.Append(nil, m.gicImage, len(m.vm.cpus)), m.vm.edges[:]...),
			},
		)
	case "os_release":
		demand(m.objects[args[0]] != nil, "not a live object")
		delete(m.objects, args[0])
	case "mach_absolute_time":
		m.now++ // no two readings agree
		value = uintptr(m.now)
	case "sys_icache_invalidate":
		demand(
			slices.ContainsFunc(m.vm.mappings, func(r fakeMapping) bool { return args[0]-r.host < r.size }),
			"not the guest's memory",
		)
		m.flushed += int(args[1])
	default:
		return 0, false
	}
	return value, true
}

func (m *fakeMac) processCall(name string, args []uintptr) (known bool) {
	switch name {
	case "mach_timebase_info":
		*at[[2]uint32](args[0]) = [2]uint32{125, 3}
	case "hv_vm_get_max_vcpu_count":
		*at[uint32](args[0]) = 32
	case "hv_vm_config_get_max_ipa_size":
		*at[uint32](args[0]) = 38
	case "hv_vm_config_set_ipa_size":
		demand(args[1] <= 38, "too many bits")
		m.object(args[0], "VM configuration").addressBits = args[1]
	case "hv_vm_create":
		demand(m.vm == nil, "a process has one VM")
		m.vm = &fakeVM{addressBits: 36, writable: map[uintptr]bool{}}
		if args[0] != 0 {
			m.vm.addressBits = m.object(args[0], "VM configuration").addressBits
		}
	case "hv_vm_destroy":
		demand(
			m.vm != nil && !slices.ContainsFunc(m.vm.cpus, func(c *fakeCPU) bool { return !c.destroyed }),
			"vCPUs are destroyed first",
		)
		m.vm = nil
	default:
		return false
	}
	return true
}

func (v *fakeVM) isRunning() bool {
	return slices.ContainsFunc(v.cpus, func(c *fakeCPU) bool { return c.running })
}

func (v *fakeVM) mappingOf(address uintptr) *fakeMapping {
	for i, r := range v.mappings {
		if address-r.guest < r.size {
			return &v.mappings[i]
		}
	}
	return nil
}

func (v *fakeVM) protect(guest, size, flags uintptr) {
	demand(flags == 5 || flags == 7, "RAM must be readable and executable")
	for page := guest; page < guest+size; page += fakePage {
		demand(v.mappingOf(page) != nil, "not mapped")
		v.writable[page] = flags&2 != 0
	}
}

func (m *fakeMac) memoryCall(name string, args []uintptr) (known bool) {
	v := m.vm
	switch name {
	case "hv_vm_map":
		r := fakeMapping{args[0], args[1], args[2]}
		demand((r.host|r.guest|r.size)%fakePage == 0 && r.size > 0, "not whole 16 KiB pages")
		demand(v.gic != nil && r.guest+r.size <= 1<<v.addressBits, "comes after the GIC, and within the address size")
		demand(r.guest >= v.gic.redistributor+32<<20 || r.guest+r.size <= v.gic.distributor, "overlaps the GIC")
		demand(
			!slices.ContainsFunc(v.mappings,
				func(o fakeMapping) bool { return r.guest < o.guest+o.size && o.guest < r.guest+r.size }),
			"already mapped",
		)
		demand(unix.Msync(bytesAt(r.host, r.size), unix.MS_ASYNC) == nil, "the host's memory is not mapped")
		v.mappings = append(v.mappings, r)
		v.protect(r.guest, r.size, args[3])
	case "hv_vm_unmap":
		i := slices.IndexFunc(v.mappings, func(r fakeMapping) bool { return r.guest == args[0] && r.size == args[1] })
		demand(i >= 0 && !v.isRunning(), "needs exactly a range that was mapped, and all vCPUs stopped")
		m.unmapped += args[1]
		v.mappings = slices.Delete(v.mappings, i, i+1)
	case "hv_vm_protect":
		demand((args[0]|args[1])%fakePage == 0, "not whole 16 KiB pages")
		v.protect(args[0], args[1], args[2])
	default:
		return false
	}
	return true
}

func (m *fakeMac) gicCall(name string, args []uintptr) (known bool) {
	v := m.vm
	switch name {
	case "hv_gic_get_redistributor_region_size":
		*at[uint64](args[0]) = 32 << 20
	case "hv_gic_config_set_distributor_base":
		m.object(args[0], "GIC configuration").distributor = args[1]
	case "hv_gic_config_set_redistributor_base":
		m.object(args[0], "GIC configuration").redistributor = args[1]
	case "hv_gic_create":
		g := m.object(args[0], "GIC configuration")
		demand(v.gic == nil && len(v.cpus) == 0, "comes once, and before any vCPU")
		demand(
			g.distributor != 0 && g.redistributor >= g.distributor+64<<10 &&
				(g.distributor|g.redistributor)%(64<<10) == 0,
			"bad addresses",
		)
		v.gic = g
	case "hv_gic_set_spi":
		demand(v.gic != nil && args[0] >= 32 && args[0] < 1020 && args[1] <= 1, "not a shared interrupt and a level")
		if v.raised[args[0]] = args[1] == 1; args[1] == 1 {
			v.edges[args[0]]++
		}
	case "hv_gic_state_get_size":
		*at[uint64](args[1]) = uint64(len(m.object(args[0], "GIC state").image))
	case "hv_gic_state_get_data":
		image := m.object(args[0], "GIC state").image
		copy(bytesAt(args[1], uintptr(len(image))), image)
	case "hv_gic_set_state":
		demand(v.gic != nil && !v.hasRun, "needs a GIC, and comes before any run")
		edges, ours := bytes.CutPrefix(bytesAt(args[0], args[1]), fmt.Append(nil, m.gicImage, len(v.cpus)))
		if !ours || len(edges) != len(v.edges) {
			panic(refusal{status: hvError})
		}
		copy(v.edges[:], edges)
		for _, c := range v.cpus {
			demand(c.hasAffinity, "comes after every MPIDR")
			c.resetInterface()
		}
	default:
		return false
	}
	return true
}

// inspect runs look while no call is in progress.
func (m *fakeMac) inspect(look func(*fakeVM)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	look(m.vm)
}
