//go:build vm

package job

import (
	"strings"
	"testing"
)

// The plug is pulled just after an old record has been rewritten, and new ones have been made.
func TestLongPowerCut(t *testing.T) {
	u := newUser(t)
	u.labUp()
	u.run("kosa8", "sandbox", "create", "shop")
	u.run("kosa8", "sandbox", "stop", "shop")
	u.run("kosa8", "sandbox", "start", "shop")
	u.run("kosa8", "sandbox", "exec", "shop", "sh", "-c", "echo durable >kept; sync")
	u.run("kosa8", "fork", "shop", "--count", "3", "--prefix", "unsynced")
	u.run("kosa8", "checkpoint", "shop")
	u.run("kosa8-lab", "down", "--force")
	u.labUp()
	list := u.run("kosa8", "sandbox", "ls")
	if strings.Contains(list, "failed") || strings.Count(list, "unsynced")%3 != 0 {
		u.Errorf("after a power cut:\n%s", list)
	}
	u.run("kosa8", "sandbox", "start", "shop")
	u.expect(u.run("kosa8", "sandbox", "exec", "shop", "cat", "kept"), "durable")
	u.run("kosa8-lab", "down", "--force")
}
