//go:build vm && linux

package e2e

import (
	"path/filepath"
	"testing"
)

func TestCLIDoctorReport(t *testing.T) {
	file := filepath.Join(t.TempDir(), "report.json")
	expectMatch(t, mustKosa8(t, "doctor", "--report", file), `ok +confinement +Landlock \d+ keeps .* seccomp`)
	report := expectKeys(t, decodeObject(t, hostFile(file)), "version kosa8 platform kernel cpu cores memory checks")
	if report["ok"] != true || report["emulated"] != inLab(t) {
		t.Errorf("got %v", report)
	}
	expectMatch(t, hostFile(file), `(?s)9 forks took \d.*9 rewinds .* took \d`)
}
