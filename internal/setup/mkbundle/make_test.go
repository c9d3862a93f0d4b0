package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestMakeSetsUpBeforeItAssembles(t *testing.T) {
	for _, goal := range []string{"demo", "test", "test-vm", "bench", "soak"} {
		dryRun := exec.Command("make", "-n", "-C", "../../..", "HOST_OS=linux", goal)
		dryRun.Env = append(os.Environ(), "MAKEFLAGS=")
		output, err := dryRun.CombinedOutput()
		before, _, assembles := strings.Cut(string(output), "./internal/setup/mkbundle")
		if err != nil || !assembles || !strings.Contains(before, "scripts/deps") {
			t.Errorf("make %s: %v\n%s", goal, err, output)
		}
	}
}
