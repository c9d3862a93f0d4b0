//go:build vm && linux

package sandbox

import (
	"fmt"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// These scripts keep files in the guest's RAM. Each is copies of a random seed, so a page that was lost shows.
const (
	makeSeed = `mkdir /ram; mount -t tmpfs ram /ram; cd /ram; dd if=/dev/urandom of=1 bs=64k count=16 status=none; `
	// Kept and freed memory alternate. What the last round kept is freed too. Without compaction, the free pieces that
	// are too small to report would in time hold all of the junk.
	churn = `echo 1 >/proc/sys/vm/compact_memory || exit; cd /ram; for n in a b; do
	cat 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 >junk$n; cat 1 1 1 >new$n; mv new$n kept$n
done; `
	sumKept = `cd /ram; cat kepta keptb | md5sum`
	// The balloon interrupts once it has discarded a report's pages.
	countReports = `cd /sys/bus/virtio/drivers/virtio_balloon && grep virtio* /proc/interrupts`
)

// Each round frees memory, and copies the machine just as the host begins to get it back.
func TestVMLongFreedMemorySoak(t *testing.T) {
	strategies := []cow.Strategy{cow.Spaces, cow.Files, cow.Workers}
	for _, strategy := range strategies[:soakCount(1, len(strategies))] {
		t.Run(string(strategy), func(t *testing.T) {
			home := newHome(t)
			t.Setenv("KOSA8_MEMORY", string(strategy))
			freeAndCopy(t, openManager(t, home), strategy, soakCount(3, 60))
		})
	}
}

func freeAndCopy(t *testing.T, m *Manager, strategy cow.Strategy, rounds int) {
	ctx := t.Context()
	s := get(m.Create(ctx, "web", testConfig(Config{})))(t)
	want := sh(t, s, makeSeed+"cat 1 1 1 1 1 1 | md5sum")
	resident := func() int64 {
		usage := get(s.Inspect(ctx))(t).Usage
		return usage.Private + usage.Shared
	}
	for round := range rounds {
		sh(t, s, churn)
		full, name := resident(), fmt.Sprint("round", round)
		reports := sh(t, s, countReports+" && rm /ram/junk*")
		eventually(t, "a report is done", func() bool { return sh(t, s, countReports) != reports })
		// In file memory, a discarded page goes back to what a fork stored, which counts as much.
		if strategy == cow.Spaces {
			eventually(t, "freed memory goes back", func() bool { return resident() < full-4<<20 })
		}

		previous := s
		switch round % 3 {
		case 0:
			s = fork(t, s, 1)[0]
		case 1:
			get(s.Checkpoint(ctx, CheckpointOptions{Wait: true}))(t)
			sh(t, s, "rm /ram/kept*")
			get(s.Rewind(ctx, ""))(t)
		case 2:
			get(s.Snapshot(ctx, name))(t)
			s = get(m.Restore(ctx, name, name, RestoreOptions{}))(t)
		}
		expect(t, s, sumKept, want)
		if previous != s {
			expect(t, previous, sumKept, want)
			must(t, previous.Remove(ctx))
		}
	}
	quietKernel(t, s)
}
