package vmm

import (
	"strings"
	"testing"
)

func TestFingerprintCoversWhatShapesAMachine(t *testing.T) {
	seen := map[string]int{}
	for i, config := range []Config{
		{}, {Cmdline: "debug"}, {CPUs: 2}, {Memory: 1 << 30}, {Network: true},
		{Disks: []Disk{{Size: 512}}}, {Disks: []Disk{{Size: 1024}}}, {Disks: []Disk{{Size: 512, Protected: true}}},
	} {
		first, err := config.Fingerprint()
		config.Dir = "elsewhere"
		if again, _ := config.Fingerprint(); err != nil || again != first {
			t.Errorf("config %d: %s and then %s (%v)", i, first, again, err)
		}
		if other, ok := seen[first]; ok {
			t.Errorf("configs %d and %d have one fingerprint", other, i)
		}
		seen[first] = i
	}
	// No Config changes these, but a later version may.
	description := Config{}.description(shape{CPUs: 1, Memory: 2 << 20, Network: true})
	for _, part := range []string{
		baseCmdline, "name:network id:1 features:", "queueSizes:[512 256] config:", "name:vsock",
	} {
		if !strings.Contains(description, part) {
			t.Errorf("%q is not in:\n%s", part, description)
		}
	}
}
