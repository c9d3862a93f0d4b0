package kvm

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

func TestARunThatIsRefusedForEverNamesTheLimit(t *testing.T) {
	host, setUp := space.NewLocal(nil, nil), new(space.Batch)
	defer host.Close()
	c := &vcpu{thread: host.AddThread(setUp)}
	if err := host.Run(setUp); err != nil {
		t.Fatal(err)
	}
	// A wait of no time for a signal that never comes gives EAGAIN, as KVM_RUN does at the limit.
	b := &c.drainAndEnter.Batch
	c.drainAndEnter.run = b.Try("KVM_RUN", unix.SYS_RT_SIGTIMEDWAIT,
		b.Words(0), space.Int(0), b.Words(0, 0), space.Int(8))
	if err := c.thread.Start(b); err != nil {
		t.Fatal(err)
	}
	if err := c.serve(nil); fault.CodeOf(err) != fault.Exhausted || !strings.Contains(err.Error(), "pids.max") {
		t.Errorf("got %v", err)
	}
}
