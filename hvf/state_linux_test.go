package hvf

import (
	"maps"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

func (r *fakeRegisters) scramble(seed byte) {
	random := rand.NewChaCha8([32]byte{seed})
	for n := range r.general {
		if n != fakePC {
			r.general[n] = random.Uint64()
		}
	}
	for n := range r.vectors {
		_, _ = random.Read(r.vectors[n][:]) // never fails
	}
	for _, group := range []map[uintptr]uint64{r.system, r.icc} {
		for id := range group {
			group[id] = random.Uint64()
		}
	}
}

func (g *guest) registers(cpu int) (r fakeRegisters) {
	g.with(cpu, func(c *fakeCPU) { r = fakeRegisters{c.general, c.vectors, maps.Clone(c.system), maps.Clone(c.icc)} })
	return r
}

func macOf(t testing.TB, version string) *fakeMac {
	mac := newFakeMac(t)
	mac.version = version
	return mac
}

func TestForkOfAForkHasEveryRegisterAndTheGIC(t *testing.T) {
	for _, version := range []string{"15.1", "26.4"} {
		parent := bootOn(macOf(t, version), boardOf(3, newMemory(t)))
		parent.psci(0, 0xc4000003, 2, entryPoint, 0)
		for _, cpu := range []int{0, 2} {
			parent.with(cpu, func(c *fakeCPU) { c.scramble(byte(cpu)) })
		}
		parent.Interrupt(4)
		grandchild := parent.fork(macOf(t, version)).fork(macOf(t, version))
		for _, cpu := range []int{0, 2} {
			if got, want := grandchild.registers(cpu), parent.registers(cpu); !reflect.DeepEqual(got, want) {
				t.Errorf("macOS %s, CPU %d:\n got %x\nwant %x", version, cpu, got, want)
			}
		}
		if state := grandchild.psci(0, 0xc4000004, 1, 0); state != 1 {
			t.Errorf("the CPU that was off is in state %d", state)
		}
		if edges := grandchild.mac.vm.edges[36]; edges != 1 {
			t.Errorf("the GIC holds %d edges, want 1", edges)
		}
	}
}

func TestGuestTimeStopsOnlyWhenAskedTo(t *testing.T) {
	const hour, readings = 24e6 * 3600, 100
	g := boot(t, 2)
	wantCounter := func(g *guest, want uint64) {
		t.Helper()
		g.with(0, func(c *fakeCPU) {
			if got := g.mac.now - c.timerOffset; got-want > readings {
				t.Errorf("the counter is %d, want %d", got, want)
			}
		})
	}
	wait := func() { g.mac.inspect(func(*fakeVM) { g.mac.now += hour }) }
	wait()
	state := g.pauseAndSave()
	wait()
	check(t, g.Resume(state))
	wantCounter(g, hour)

	check(t, g.Pause())
	wait()
	check(t, g.Resume(nil))
	wantCounter(g, 2*hour)

	justBooted := newFakeMac(t)
	justBooted.now = 1000 // so the offset wraps
	wantCounter(g.fork(justBooted), 2*hour)
}

func TestForksSeeEveryWriteBeforeThemAndNoneAfter(t *testing.T) {
	const first, last, fromDevice = ramBase, ramBase + ramSize - 1, ramBase + 5*fakePage
	parent := boot(t, 1)
	if exits := [...]int{
		parent.do(0, store(first, 1)),
		parent.do(0, store(first+fakePage-1, 1)),
		parent.do(0, store(last, 1)),
	}; exits != [...]int{
		1,
		0,
		1,
	} {
		t.Errorf("exits: %d, want one for each page", exits)
	}
	family := []*guest{parent}
	for value := byte(2); value < 5; value++ {
		from := family[len(family)-1]
		child := from.fork(newFakeMac(t))
		child.do(0, store(first, value))
		must(child.memory.WriteAt([]byte{value}, fromDevice-ramBase))(t)
		from.do(0, store(last, 100+value))
		family = append(family, child)
	}
	for i, want := range [][3]byte{{1, 0, 102}, {2, 2, 103}, {3, 3, 104}, {4, 4, 1}} {
		for _, g := range []*guest{family[i], family[i].fork(newFakeMac(t))} {
			if got := [...]byte{g.load(first), g.load(fromDevice), g.load(last)}; got != want {
				t.Errorf("generation %d has %d, want %d", i, got, want)
			}
		}
	}
}

func TestEveryKindOfWriteToRAMIsTracked(t *testing.T) {
	g := boot(t, 1)
	// stp, dc ivac, and table walks for data and for an instruction: none of them can be decoded.
	syndromes := []uint64{0x9200004f, 0x9200014f, 0x9200008f, 0x8200008f}
	for i, syndrome := range syndromes {
		g.do(0, storeAs(syndrome, ramBase+uintptr(i)*fakePage+9, 7))
	}
	child := g.fork(newFakeMac(t))
	for i, syndrome := range syndromes {
		if child.load(ramBase+uintptr(i)*fakePage+9) != 7 {
			t.Errorf("the write behind syndrome %#x was lost", syndrome)
		}
	}
}

func TestAWriteThatProtectionMissedIsForkedToo(t *testing.T) {
	const address = ramBase + 9*fakePage
	g := boot(t, 1)
	for value := range byte(2) { // to zeros, and then to a file's page
		g.do(0, func(v *fakeVM, c *fakeCPU) *fakeExit {
			v.writable[address] = true
			return store(address, 5+value)(v, c)
		})
		if got := g.fork(newFakeMac(t)).load(address); got != 5+value {
			t.Errorf("the fork has %d, want %d", got, 5+value)
		}
	}
}

func TestAForkRemapsOnlyWhatChanged(t *testing.T) {
	const size = 16 * maxMapping
	memory := must(cow.NewMemory(cow.MemoryConfig{Size: size, Strategy: cow.Files, Dir: t.TempDir()}))(t)
	t.Cleanup(func() { memory.Close() })
	board := boardOf(1, memory)
	board.RAM[0].Size = size
	g := bootOn(newFakeMac(t), board)
	g.do(0, store(ramBase, 1))
	g.do(0, store(ramBase+size-1, 0)) // which leaves the long run of zeros one
	check(t, g.Pause())
	must(memory.Fork())(t).Close()
	if g.mac.unmapped != 2*maxMapping {
		t.Errorf("%d bytes were unmapped", g.mac.unmapped)
	}
	check(t, g.Resume(nil))
	for address := uintptr(ramBase); address < ramBase+size; address += maxMapping - fakePage {
		if exits := g.do(0, store(address, 2)); exits != 1 {
			t.Errorf("a write at %#x took %d exits", address, exits)
		}
	}
}

func TestRAMInTwoRegionsAndAboveTheDefaultAddressSize(t *testing.T) {
	const high = 100 << 30
	board := boardOf(1, newMemory(t))
	board.RAM = []hv.Region{{Address: ramBase, Size: 6 << 20}, {Address: high, Offset: 6 << 20, Size: 2 << 20}}
	g := bootOn(newFakeMac(t), board)
	g.do(0, store(high+3, 9))
	check(t, g.Pause())
	copied, data := must(g.memory.Fork())(t), []byte{0}
	defer copied.Close()
	if must(copied.ReadAt(data, 6<<20+3))(t); data[0] != 9 {
		t.Fatal("got", data[0])
	}
}

func TestCheckStateRefusesWhatLoadWould(t *testing.T) {
	state := bootOn(macOf(t, "26.0"), boardOf(2, newMemory(t))).pauseAndSave()
	on := func(version string, change func(*fakeMac)) hv.Hypervisor {
		mac := macOf(t, version)
		change(mac)
		return must(open(mac.host()))(t)
	}
	asItIs := func(*fakeMac) {}
	check(t, on("26.1", asItIs).CheckState(state, 2))
	wantError(t, on("26.0", func(m *fakeMac) { m.chip++ }).CheckState(state, 2), fault.Incompatible, "same chip")
	wantError(t, on("27.0", func(m *fakeMac) { m.gicImage = "gic-27" }).CheckState(state, 2), fault.Incompatible,
		"macOS 27.0 refuses", "hv_gic_set_state")
	wantError(t, on("15.1", asItIs).CheckState(state, 2), fault.Incompatible, "macOS 15.1 refuses",
		"hv_vcpu_set_sys_reg")
	same := on("26.0", asItIs)
	wantError(t, same.CheckState(state, 1), fault.Corrupt, "damaged")
	for _, size := range []int{0, 10, 500, len(state) - 1} {
		wantError(t, same.CheckState(state[:size], 2), fault.Corrupt, "damaged")
	}
}

func FuzzState(f *testing.F) {
	f.Add(boot(f, 1).pauseAndSave())
	f.Fuzz(func(t *testing.T, state []byte) {
		h := must(open(newFakeMac(t).host()))(t)
		vm, err := h.Load(hv.Board{CPUs: 1}, state)
		if err == nil {
			vm.Close()
		}
		for _, err := range []error{err, h.CheckState(state, 1)} {
			if code := fault.CodeOf(err); err != nil && code != fault.Corrupt && code != fault.Incompatible {
				t.Fatal(err)
			}
		}
	})
}
