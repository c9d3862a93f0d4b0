//go:build vm && linux && amd64

package vmm

import (
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

// With no init to run, the kernel gets through all of its boot and then says so.
func TestVMBzImageBootsOnOneCPUAndAFailedBootShowsTheConsole(t *testing.T) {
	m := must(
		Boot(t.Context(), Config{Kernel: vmtest.PackedKernel(t), Memory: 256 << 20, Cmdline: "cryptomgr.notests"}),
	)(
		t,
	)
	defer m.Close()
	<-m.Done()
	if text := m.Err().
		Error(); !strings.Contains(text, "panicked: VFS: Unable to mount root fs") ||
		!strings.Contains(text, "its console ended with") {
		t.Fatal(text)
	}
}
