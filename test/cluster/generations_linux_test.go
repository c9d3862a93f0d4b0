//go:build vm

package cluster

import (
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
)

// The home and the node are different labs, which take turns. The node stands for an older CPU, whose TSC seems to
// count at another rate.
func TestANodeOfAnotherGeneration(t *testing.T) {
	u := user{testcluster.NewUser(t), t}
	defer func() { _ = u.Command("kosa8-lab", "down", "--force").Run() }()
	u.Output(u.Command("kosa8-lab", "up", "--slow-clock", "4"))
	jobs := map[string]string{}
	for name, flags := range map[string][]string{"own": nil, "v2": {"--cpu-baseline", "x86-64-v2"}} {
		u.create(name, "256M", flags...)
		u.shell(name, "echo warm >/dev/shm/state")
		variants := []string{"false", "sleep 1; echo far >>/dev/shm/state"}
		jobs[name] = u.explore(name, variants, "-d", "--pods", "1", "--schedule-timeout", "1h").ends(0)
	}
	u.Output(u.Command("kosa8-lab", "down"))

	stop := u.StartNode("--slow-clock", "3", "--kernel-args", "clearcpuid=aes,avx2")
	u.awaitEmptyNamespace()
	stop()

	u.Output(u.Command("kosa8-lab", "up", "--slow-clock", "4"))
	said, _ := u.Command("kosa8", "job", "wait", jobs["own"]).CombinedOutput()
	u.expect(string(said), "failed on node lab", "lacks: aes, avx2", "--cpu-baseline")
	result, _ := u.result(u.Run("job", "wait", jobs["v2"], "--json"), 2)
	u.expect(u.shell(*result.Winner, "sleep 1; cat /dev/shm/state"), "warm\nfar")
}
