package hvf

import (
	"slices"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

func TestFirstCPUStartsAsLinuxExpects(t *testing.T) {
	g := boot(t, 18)
	g.with(0, func(c *fakeCPU) {
		if got, want := [...]uint64{
			c.general[fakePC],
			c.general[0],
			c.general[34],
		}, [...]uint64{
			entryPoint,
			entryArg,
			0x3c5,
		}; got != want {
			t.Errorf("PC, X0 and CPSR are %#x, want %#x", got, want)
		}
		if counter := g.mac.now - c.timerOffset; counter > 100 {
			t.Errorf("the counter starts at %d", counter)
		}
		if g.mac.flushed < 3*fakePage {
			t.Errorf("only %d bytes of code were published", g.mac.flushed)
		}
	})
	if state := g.psci(0, 0xc4000004, 0x101, 0); state != 1 {
		t.Errorf("the last CPU is in state %d, want off", state)
	}
}

func TestDeviceLoads(t *testing.T) {
	g := boot(t, 1)
	for name, c := range map[string]struct{ syndrome, want uint64 }{
		"ldrb w5":  {0x93050006, 0x81},
		"ldrh w5":  {0x93450006, 0x8281},
		"ldr w5":   {0x93850006, 0x84838281},
		"ldr x5":   {0x93c58006, 0x8887868584838281},
		"ldrsb w5": {0x93250006, 0xffffff81},
		"ldrsb x5": {0x93258006, 0xffffffffffffff81},
		"ldrsh w5": {0x93650006, 0xffff8281},
		"ldrsw x5": {0x93a58006, 0xffffffff84838281},
		"ldr wzr":  {0x939f0006, 7}, // and the PC, whose number is also 31, must only step
		"dc civac": {0x92000146, 7},
	} {
		g.with(0, func(c *fakeCPU) { c.general[5] = 7 })
		if exits, got := g.do(0, trap(c.syndrome, device)), g.register(0, 5); exits != 1 || got != c.want {
			t.Errorf("%s: %#x after %d exits, want %#x", name, got, exits, c.want)
		}
	}
	if len(g.writes) > 0 {
		t.Error("a load wrote", <-g.writes)
	}
}

func TestDeviceStores(t *testing.T) {
	g := boot(t, 1)
	g.with(0, func(c *fakeCPU) { c.general[30] = 0x0807060504030201 })
	for syndrome, want := range map[uint64]string{
		0x931e0046: "01", 0x935e0046: "01 02", 0x939e0046: "01 02 03 04", 0x93de8046: "01 02 03 04 05 06 07 08",
		0x939f0046: "00 00 00 00", // str wzr
	} {
		g.do(0, trap(syndrome, device+8))
		if got := receive(t, g.writes); got != "0xc000008: "+want {
			t.Errorf("%#x wrote %s, want %s", syndrome, got, want)
		}
	}
}

func TestParkedCPUWaitsForTheNextResume(t *testing.T) {
	g := boot(t, 1)
	i := g.begin(0, trap(0x939f0046, parkingLot))
	receive(t, g.writes)
	check(t, g.Pause())
	select {
	case <-i.done:
		t.Fatal("the vCPU went on")
	default:
	}
	check(t, g.Resume(nil))
	if receive(t, i.done); i.exits != 1 {
		t.Fatalf("the write was made %d times", i.exits)
	}
}

func TestTrappedRegistersReadAsZeroAndWaitsEnd(t *testing.T) {
	g := boot(t, 1)
	for name, c := range map[string]struct{ syndrome, want uint64 }{
		"mrs x3, oslsr_el1":  {0x62280463, 0},
		"msr osdlr_el1, x3":  {0x62280466, 9},
		"mrs xzr, oslsr_el1": {0x622807e3, 9},
		"wfi":                {0x07e00000, 9},
		"wfe":                {0x07e00001, 9},
	} {
		g.with(0, func(c *fakeCPU) { c.general[3] = 9 })
		if exits, got := g.do(0, trap(c.syndrome, 0)), g.register(0, 3); exits != 1 || got != c.want {
			t.Errorf("%s: X3 is %d after %d exits", name, got, exits)
		}
	}
}

// The guest serves the timer and then idles inside its run, so nothing that it does is an exit.
func TestAReportedTimerIsDeliveredAndUnmaskedOnceServed(t *testing.T) {
	g := boot(t, 1)
	g.do(0, func(_ *fakeVM, c *fakeCPU) *fakeExit {
		if c.timerMasked {
			return nil
		}
		c.system[0xdf19], c.timerMasked = 5, true
		return &fakeExit{reason: 2}
	})
	g.with(0, func(c *fakeCPU) {
		if c.system[0xdf19] = 1; c.pending != 1<<27 {
			t.Errorf("the pending interrupts are %#x", c.pending)
		}
	})
	for masked, start := true, time.Now(); masked; {
		if g.with(0, func(c *fakeCPU) { masked = c.timerMasked }); time.Since(start) > testTimeout {
			t.Fatal("the timer is still masked")
		}
	}
}

func TestAGuestThatWaitsByExitsDoesNotSpin(t *testing.T) {
	const waits = 20
	g, start := boot(t, 1), time.Now()
	for range waits {
		g.do(0, trap(0x07e00000, 0))
	}
	if took := time.Since(start); took < waits*lookInterval {
		t.Errorf("%d waits took only %v", waits, took)
	}
}

func TestASignalToTheThreadDoesNotEndTheGuest(t *testing.T) {
	g, signals := boot(t, 1), 0
	exits := g.do(0, func(*fakeVM, *fakeCPU) *fakeExit {
		if signals++; signals > 100 {
			return nil
		}
		return &fakeExit{reason: 3}
	})
	if exits != 100 {
		t.Errorf("got %d exits", exits)
	}
}

func TestGuestsEndIsExplained(t *testing.T) {
	for name, c := range map[string]struct {
		step
		reason string
	}{
		"power off": {hvc(0x84000008), "powered off"},
		"reset":     {hvc(0x84000009), "rebooted"},
		"ldp from device": {
			trap(0x92000006, device),
			"not a plain load or store (syndrome 0x92000006, address 0xc000000, PC 0x80200000)",
		},
		"table in device":  {trap(0x92000186, device), "not a plain load or store"},
		"code in device":   {trap(0x82000006, device), "no handler"},
		"brk":              {trap(0xf2000800, 0), "no handler"},
		"unfixable in RAM": {trap(0x92000010, ramBase), "does not go away"},
		"unknown reason":   {func(*fakeVM, *fakeCPU) *fakeExit { return &fakeExit{reason: 3} }, "exit reason 3"},
	} {
		t.Run(name, func(t *testing.T) {
			g := boot(t, 2)
			g.begin(0, c.step)
			wantError(t, receive(t, g.stopped), fault.GuestFailed, c.reason)
			wantError(t, g.Pause(), fault.GuestFailed, c.reason)
		})
	}
}

func TestPSCIAnswers(t *testing.T) {
	g := boot(t, 2)
	for name, c := range map[string]struct {
		args []uint64
		want int64
	}{
		"version":                 {[]uint64{0x84000000}, 0x10000},
		"only W0 counts":          {[]uint64{0xffffffff84000000}, 0x10000},
		"has CPU_ON":              {[]uint64{0x8400000a, 0xc4000003}, 0},
		"has no SYSTEM_RESET2":    {[]uint64{0x8400000a, 0xc4000012}, -1},
		"has no SMCCC_VERSION":    {[]uint64{0x8400000a, 0x80000000}, -1},
		"no wide SYSTEM_OFF":      {[]uint64{0xc4000008}, -1},
		"suspend":                 {[]uint64{0xc4000001}, 0},
		"migration":               {[]uint64{0x84000006}, 2},
		"unknown":                 {[]uint64{0x86000000}, -1},
		"start a running CPU":     {[]uint64{0xc4000003, 0, entryPoint, 0}, -4},
		"start no CPU":            {[]uint64{0xc4000003, 2, entryPoint, 0}, -2},
		"state of a running CPU":  {[]uint64{0xc4000004, 0, 0}, 0},
		"narrow call, wide junk":  {[]uint64{0x84000004, 5<<32 | 1, 0}, 1},
		"state of no CPU":         {[]uint64{0xc4000004, 0x100, 0}, -2},
		"state at a higher level": {[]uint64{0xc4000004, 0, 1}, -2},
	} {
		if got := g.psci(0, c.args...); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
	g.with(0, func(c *fakeCPU) { c.general[0] = 0x84000000 })
	if exits, got := g.do(0, trap(0x5e000000, 0)), g.register(0, 0); exits != 1 || got != 0x10000 {
		t.Errorf("smc: %#x after %d exits", got, exits)
	}
}

func (g *guest) turnOff(cpu int) {
	g.begin(cpu, hvc(0x84000002))
	for g.psci(0, 0xc4000004, hv.Affinity(cpu), 0) != 1 { // as Linux waits for it
	}
	g.mac.inspect(func(v *fakeVM) { v.cpus[cpu].current = nil }) // the call never returns
}

func TestCPUGoesOnAndOffAndStartsAfresh(t *testing.T) {
	g := boot(t, 2)
	for round := range uint64(3) {
		if result := g.psci(0, 0xc4000003, 1, entryPoint+round<<12, 40+round); result != 0 {
			t.Fatal("CPU_ON gave", result)
		}
		g.with(1, func(c *fakeCPU) {
			got := [...]uint64{c.general[fakePC], c.general[0], c.general[34], c.system[0xc080]}
			if want := [...]uint64{entryPoint + round<<12, 40 + round, 0x3c5, fakeResetSCTLR}; got != want {
				t.Errorf("PC, X0, CPSR and SCTLR are %#x, want %#x", got, want)
			}
			c.system[0xc080] |= 1
			c.general[34] = 5
		})
		g.turnOff(1)
		g = g.fork(newFakeMac(t))
	}
}

func TestCPUThatIsStillPendingStartsInAFork(t *testing.T) {
	g := boot(t, 2)
	check(t, g.Pause())
	v := g.VM.(*vm) // as if CPU 0's call had been the last thing before the pause
	if got := [...]int64{
		v.turnOn(1, entryPoint+64, 3),
		v.turnOn(1, 0, 0),
		v.affinityInfo(1, 0),
	}; got != [...]int64{
		0,
		-5,
		2,
	} {
		t.Fatal(got)
	}
	if pc := g.fork(newFakeMac(t)).register(1, fakePC); pc != entryPoint+64 {
		t.Fatalf("it starts at %#x", pc)
	}
}

// The fake loses each kick that comes with another exit, and this guest does nothing but exit.
func TestPauseStopsACPUThatLosesKicks(t *testing.T) {
	g := boot(t, 1)
	g.begin(0, func(*fakeVM, *fakeCPU) *fakeExit { return &fakeExit{reason: 0} })
	for range 200 {
		check(t, g.Pause())
		g.mac.inspect(func(v *fakeVM) {
			if v.isRunning() {
				t.Fatal("it still runs")
			}
		})
		check(t, g.Resume(nil))
	}
}

func TestInterruptIsOneEdgeAndIsSafeAfterClose(t *testing.T) {
	g := boot(t, 1)
	g.Interrupt(3)
	g.mac.inspect(func(v *fakeVM) {
		if v.edges[35] != 1 || slices.Contains(v.raised[:], true) {
			t.Errorf("%d edges, and the line is high: %t", v.edges[35], v.raised[35])
		}
	})
	g.Close()
	if g.Interrupt(3); len(g.stopped) > 0 {
		t.Error(<-g.stopped)
	}
}

func FuzzExit(f *testing.F) {
	for _, syndrome := range []uint64{
		0x93850006, 0x939f0046, 0x92000146, 0x5a000000, 0x5e000000, 0x62280463, 0x07e00000, 0x8200008f,
	} {
		f.Add(syndrome, uint64(device), uint64(0x84000000))
	}
	f.Add(uint64(0x9301004f), uint64(ramBase+ramSize-1), uint64(0))
	f.Fuzz(func(t *testing.T, esr, address, x0 uint64) {
		g := boot(t, 2)
		check(t, g.Pause())
		err := g.VM.(*vm).onEach(func(c *vcpu) {
			c.write(setRegister, 0, x0)
			before := c.read(getRegister, regPC)
			*c.last = exit{reason: exitException, syndrome: syndrome(esr), address: address}
			c.handleExit()
			if moved := c.read(getRegister, regPC) - before; moved != 0 && moved != 4 {
				t.Errorf("the PC moved by %#x", moved)
			}
		})
		if err != nil && fault.CodeOf(err) != fault.GuestFailed {
			t.Fatal(err)
		}
	})
}
