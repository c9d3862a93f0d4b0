//go:build vm

package sandbox

import (
	"archive/tar"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// A rehearsal that fails is only logged, so nothing else would notice.
func TestVMSandboxesInheritTheirTemplatesHotPages(t *testing.T) {
	s := create(t, "web", Config{})
	expect(t, s, "hostname; head -1 /run/kosa8/identity", "web\nname=web")
	snap, _, err := inner(s).capture(t.Context(), nil)
	must(t, err)
	defer snap.Release()
	var state struct {
		Hot struct{ Written [][2]int64 }
	}
	must(t, json.Unmarshal(get(snap.vm.State())(t), &state))
	if none := len(state.Hot.Written) == 0; none != inFileMemory() {
		t.Errorf("the sandbox has %d ranges of hot pages", len(state.Hot.Written))
	}
}

func TestVMLongImageWhoseShellHangsIsStillUsable(t *testing.T) {
	busybox := string(get(os.ReadFile(vmtest.Busybox(t)))(t))
	ref := testimage.Build(t, "", image.Config{}, []testimage.File{
		{Header: tar.Header{Name: "bin/busybox", Mode: 0o755}, Body: busybox},
		{Header: tar.Header{Name: "bin/sh", Mode: 0o755}, Body: "#!/bin/busybox sh\n/bin/busybox sleep 1000\n"},
	})
	s := create(t, "odd", Config{Image: ref})
	var processes strings.Builder
	get(s.Exec(t.Context(), Command{Args: []string{"busybox", "ps"}, Stdout: &processes}))(t)
	if list := processes.String(); !strings.Contains(list, "busybox ps") || strings.Contains(list, "sleep") {
		t.Errorf("the sandbox runs:\n%s", list)
	}
}
