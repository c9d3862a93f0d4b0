package hvf

import (
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

func TestOpenNamesTheCauseAndTheRemedy(t *testing.T) {
	refusing := func(status uintptr) func(*fakeMac, *host) {
		return func(m *fakeMac, _ *host) { m.refuse = map[string]uintptr{"hv_vm_create": status} }
	}
	for name, c := range map[string]struct {
		change        func(*fakeMac, *host)
		cause, remedy string
	}{
		"unsigned":    {refusing(hvDenied), "com.apple.security.hypervisor", "codesign --force --sign -"},
		"unsupported": {refusing(hvUnsupported), "inside a virtual machine", "on the Mac itself"},
		"odd status":  {refusing(5), "unusable", "hv_vm_create: error 0x5"},
		"nested": {
			func(_ *fakeMac, h *host) { h.supported = false }, "inside a virtual machine", "on the Mac itself",
		},
		"old":   {func(_ *fakeMac, h *host) { h.version = "14.7.1" }, "macOS 14.7.1", "15 or later"},
		"Intel": {func(_ *fakeMac, h *host) { h.arch = "amd64" }, "Intel Mac", "Linux with KVM"},
		"Rosetta": {
			func(_ *fakeMac, h *host) { h.arch, h.translated = "amd64", true }, "Rosetta", "darwin/arm64",
		},
		"no GIC": {
			func(m *fakeMac, _ *host) { m.missing = "hv_gic_create" }, "lacks hv_gic_create", "update macOS",
		},
		"half a vector": {func(m *fakeMac, _ *host) { m.narrow = true }, "unusable", "SIMD register"},
	} {
		t.Run(name, func(t *testing.T) {
			mac := newFakeMac(t)
			on := mac.host()
			c.change(mac, &on)
			_, err := open(on)
			wantError(t, err, fault.Unavailable, c.cause, c.remedy)
		})
	}
	err := Check()
	wantError(t, err, fault.Unavailable, "this is linux")
}

func TestBootRefusesWhatTheMacCannotDo(t *testing.T) {
	h := must(open(newFakeMac(t).host()))(t)
	attempt := func(board hv.Board) error {
		vm, err := h.Boot(board, hv.Entry{})
		if err == nil {
			t.Cleanup(vm.Close)
		}
		return err
	}
	board := boardOf(33, newMemory(t))
	wantError(t, attempt(board), fault.Invalid, "at most 32 CPUs")
	board.CPUs, board.RAM[0].Size = 1, 300<<30
	wantError(t, attempt(board), fault.Invalid, "at most 254 GiB")
	if spaces, err := cow.NewMemory(cow.MemoryConfig{Size: ramSize, Strategy: cow.Spaces}); err == nil {
		defer spaces.Close()
		wantError(t, attempt(boardOf(1, spaces)), fault.Invalid, "memory in files")
	}
	check(t, attempt(boardOf(1, newMemory(t))))
	wantError(t, attempt(boardOf(1, newMemory(t))), fault.Exhausted, "one VM in a process")
}

func TestFailureOfAnyCallInLoadOrSaveIsReportedAndLeavesNothing(t *testing.T) {
	state, mac := boot(t, 1).pauseAndSave(), newFakeMac(t)
	h, memory := must(open(mac.host()))(t), newMemory(t)
	for call := 1; ; call++ {
		mac.calls, mac.failAt = 0, call
		vm, err := h.Load(boardOf(1, memory), state)
		if err == nil {
			_, err = vm.Save()
			vm.Close()
		}
		if mac.vm != nil || len(mac.objects) > 0 {
			t.Fatalf("call %d: something is left", call)
		}
		if mac.calls < call {
			check(t, err)
			return
		}
		wantError(t, err, fault.Exhausted, "HV_NO_RESOURCES")
	}
}

func TestTheLimitOnVMsIsNamed(t *testing.T) {
	mac := newFakeMac(t)
	h := must(open(mac.host()))(t)
	mac.refuse = map[string]uintptr{"hv_vm_create": hvNoResources}
	_, err := h.Boot(boardOf(1, newMemory(t)), hv.Entry{})
	wantError(t, err, fault.Exhausted, "about 128")
	_, err = open(mac.host()) // as each new worker does
	wantError(t, err, fault.Exhausted, "about 128")
}

func TestMacOS26IsKnownByBothItsNumbers(t *testing.T) {
	state := bootOn(macOf(t, "26.0"), boardOf(1, newMemory(t))).pauseAndSave()
	check(t, must(open(macOf(t, "16.0").host()))(t).CheckState(state, 1))
}
