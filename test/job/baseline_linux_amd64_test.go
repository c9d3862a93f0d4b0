//go:build vm

package job

import (
	"strconv"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// The second lab stands for an older CPU, whose TSC seems to count at half the rate and cannot be scaled.
func TestLongBaselineMovesToAnOlderCPU(t *testing.T) {
	u := newUser(t)
	u.labUp("--slow-clock", "4")
	for name, flags := range map[string][]string{
		"v2": {"--cpu-baseline", "x86-64-v2", "--image", testimage.Node(t)}, "v3": {"--cpu-baseline", "x86-64-v3"},
		"own": nil,
	} {
		u.run("kosa8", append([]string{"sandbox", "create", name, "--memory", "512M"}, flags...)...)
	}
	for name, want := range map[string]string{"v2": "sse4_2", "v3": "sse4_2 avx2", "own": "sse4_2 aes avx2"} {
		flags := u.shell(name, `grep -m1 ^flags /proc/cpuinfo | tr ' ' '\n' | grep -xE 'sse4_2|aes|avx2'`)
		if flags = strings.Join(strings.Fields(flags), " "); flags != want {
			t.Errorf("%s has %q, want %q", name, flags, want)
		}
	}
	u.run("kosa8", "sandbox", "exec", "-d", "v2", "node", "-e", `let ticks = 0
		setInterval(() => require("fs").writeFileSync("/tmp/ticks", "\n".repeat(++ticks), {flag: "a"}), 50)`)
	u.shell("v2", "until [ -s /tmp/ticks ]; do sleep 0.1; done")
	for _, name := range []string{"v2", "v3", "own"} {
		u.run("kosa8", "snapshot", "create", name, name)
		u.run("kosa8", "sandbox", "rm", name)
	}
	u.run("kosa8-lab", "down")

	u.labUp("--slow-clock", "2", "--kernel-args", "clearcpuid=aes,avx2")
	for name, want := range map[string]string{"v3": "lacks: avx2;", "own": "lacks: aes, avx2"} {
		said, err := u.command("kosa8", "snapshot", "restore", name, name).CombinedOutput()
		if u.expect(string(said), want, "--cpu-baseline"); err == nil {
			t.Errorf("%s was restored", name)
		}
	}
	u.run("kosa8", "snapshot", "restore", "v2", "moved")
	u.run("kosa8", "fork", "moved", "--prefix", "copy")
	u.shell("copy1", "rm /tmp/ticks; until [ -s /tmp/ticks ]; do sleep 0.1; done")

	// Timed by the guest alone. With a timer that counted the TSC, the sleep would take twice as long.
	slept, err := strconv.Atoi(u.shell("copy1", `kill $(grep -lx node /proc/[0-9]*/comm | cut -d/ -f3)
		start=$(date +%s%3N); sleep 4; echo $(($(date +%s%3N) - start))`))
	if u.check(err); slept < 4000 || slept > 6000 {
		t.Errorf("a sleep of 4000 ms took %d", slept)
	}
	u.run("kosa8", "sandbox", "stop", "moved")
	u.run("kosa8", "sandbox", "start", "moved")
	u.expect(u.run("kosa8", "sandbox", "inspect", "moved", "--json"), `"cpu_baseline": "x86-64-v2"`)
	if flags := u.shell("moved", "grep -m1 ^flags /proc/cpuinfo"); strings.Contains(flags, " avx ") {
		t.Errorf("a restart lost the baseline: %s", flags)
	}
}

func (u *user) shell(sandbox, script string) string {
	u.Helper()
	return u.run("kosa8", "sandbox", "exec", sandbox, "sh", "-ec", script)
}
