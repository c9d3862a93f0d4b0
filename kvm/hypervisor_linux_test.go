package kvm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestUnusableKVMIsNamedWithARemedy(t *testing.T) {
	dir := t.TempDir()
	plain := filepath.Join(dir, "plain")
	if err := os.WriteFile(plain, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	failure := func(path string) error {
		_, err := open(path)
		return err
	}
	for want, err := range map[string]error{
		"does not exist": failure(filepath.Join(dir, "missing")),
		"is unusable":    failure(plain),
		"no permission":  failure("/proc/sys/kernel/osrelease"), // not even root may write it
		"PVM":            refusePVM(dir),
	} {
		if fault.CodeOf(err) != fault.Unavailable || !strings.Contains(err.Error(), "kosa8-lab") {
			t.Errorf("%s: got %v", want, err)
		} else if text := err.Error(); !strings.Contains(text, want) &&
			!strings.Contains(text, "read-only file system") {
			t.Errorf("want %q in %q", want, text)
		}
	}
	if err := refusePVM(filepath.Join(dir, "missing")); err != nil {
		t.Error(err)
	}
}
