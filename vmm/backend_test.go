package vmm

import (
	"runtime"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/hvf"
	"github.com/kosa8-vmm/kosa8/kvm"
)

func TestABackendThatCannotWorkIsRefusedByName(t *testing.T) {
	foreign := map[string]*Backend{"linux": hvf.Backend(), "darwin": kvm.Backend()}[runtime.GOOS]
	for want, backend := range map[string]*Backend{"and this is " + runtime.GOOS: foreign, "is empty": new(Backend)} {
		if _, err := openHypervisor(backend); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
