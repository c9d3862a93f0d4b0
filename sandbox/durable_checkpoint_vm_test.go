//go:build vm && linux

package sandbox

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// inRAM lists the labels of the checkpoints that a rewind need not load.
func inRAM(s *Sandbox) (labels []string) {
	for _, c := range inner(s).checkpoints.InRAM() {
		labels = append(labels, c.Label)
	}
	return labels
}

// rationMemory puts available in place of the host's figure. The Manager must have no sandbox yet.
func rationMemory(t *testing.T, m *Manager, available func() int64) {
	measured := m.available
	m.available = func() (int64, error) { return available(), nil }
	t.Cleanup(func() { m.available = measured })
}

func TestVMTenCheckpointsAreKeptAndGiveWay(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	var (
		pressed atomic.Pointer[Sandbox]
		room    atomic.Int64 // for this many of its checkpoints
	)
	rationMemory(t, m, func() int64 {
		if s := pressed.Load(); s != nil && int64(len(inRAM(s))) > room.Load() {
			return 2*defaultReserve - 1
		}
		return 2 * defaultReserve
	})
	s := create(t, "web", Config{})
	startCounter(t, s)
	settle(t, m)
	helpers := len(helperProcesses(t))
	checkpoint := func(label int) {
		get(s.Checkpoint(ctx, CheckpointOptions{Label: fmt.Sprint(label), Wait: label == 0}))(t)
	}
	checkpoint(0)
	expect(t, s, addToCounter(1), "1")
	checkpoint(1)
	expect(t, s, addToCounter(1), "2")
	must(t, s.Pause(ctx))
	for label := 2; label <= history.Kept; label++ {
		checkpoint(label)
	}
	wantCode(t, errorOf(s.Rewind(ctx, "0")), fault.NotFound)
	settle(t, m)

	// The paused machine and nine checkpoints have every page in common, and each of those has been read whole.
	if usage := get(s.Inspect(ctx))(t).Usage; usage.Private > 1<<20 || usage.Shared < 32<<20 {
		t.Errorf("saving left the sandbox with %+v", usage)
	}
	var labels []string
	for _, c := range get(s.Checkpoints())(t) {
		if c.Durable {
			labels = append(labels, c.Label)
		}
	}
	stored, disks, grown := len(
		m.chunks.List(snapshot.Checkpoints),
	), len(
		m.disks.Names(),
	), len(
		helperProcesses(t),
	)-helpers
	if strings.Join(labels, " ") != "1 2 3 4 5 6 7 8 9 10" || stored != 10 || disks != 11 || grown != 10 {
		t.Fatalf(
			"the durable checkpoints are %q, with %d stored machines, %d disks and %d more helpers",
			labels,
			stored,
			disks,
			grown,
		)
	}

	room.Store(1)
	pressed.Store(s)
	eventually(t, "the older checkpoints leave RAM", func() bool { return slices.Equal(inRAM(s), []string{"10"}) })
	room.Store(0)
	eventually(t, "their memory is freed", func() bool { return len(helperProcesses(t)) == helpers })
	pressed.Store(nil)
	get(s.Rewind(ctx, "1"))(t)
	expect(t, s, addToCounter(0), "1")
	if list := get(s.Checkpoints())(t); len(list) != history.Kept {
		t.Errorf("a rewind left %+v", list)
	}
	removeAll(m)
	wantNothing(t, m)
}

func TestVMForkNeedsOnlyTheReserveAndAnAllowance(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	var available atomic.Int64
	available.Store(1 << 40)
	rationMemory(t, m, available.Load)
	s := create(t, "web", Config{})
	unchanged := wantNoGrowth(t, m, nil)
	available.Store(256<<20 + 2*16<<20 - 1)
	_, err := s.Fork(ctx, ForkOptions{Count: 2})
	if wantCode(t, err, fault.Exhausted); !strings.Contains(err.Error(), "reserve") {
		t.Errorf("got %v", err)
	}
	wantNames(t, m, "web")
	unchanged()
	available.Add(1) // still far less than one guest's memory
	expect(t, fork(t, s, 2)[1], "echo ran", "ran")
}

// newHelper returns the process that start adds.
func newHelper(t *testing.T, m *Manager, start func()) int {
	t.Helper()
	settle(t, m)
	before := helperProcesses(t)
	start()
	settle(t, m)
	added := slices.DeleteFunc(helperProcesses(t), func(p hostProcess) bool {
		return slices.ContainsFunc(before, func(old hostProcess) bool { return old.pid == p.pid })
	})
	if len(added) != 1 {
		t.Fatalf("the new helpers are %+v", added)
	}
	return added[0].pid
}

func TestVMDeathFailsOneSandbox(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	everythingBack := wantEverythingBack(t)
	var parent *Sandbox
	machine := newHelper(t, m, func() { parent = get(m.Create(ctx, "web", testConfig(Config{})))(t) })
	startCounter(t, parent)
	expect(t, parent, "echo early >file; "+addToCounter(1), "1")
	heldCopy := newHelper(t, m, func() { get(parent.Checkpoint(ctx, CheckpointOptions{Wait: true}))(t) })
	sh(t, parent, "echo synced >file; sync")
	children := fork(t, parent, 2)
	panicker, bystander := children[0], children[1]
	wantFailed := func(s *Sandbox, err error, reason string) {
		t.Helper()
		wantCode(t, err, fault.GuestFailed)
		if info := s.Info(); info.State != Failed || !strings.Contains(info.Reason, reason) ||
			!strings.Contains(err.Error(), reason) {
			t.Errorf("after %q: %+v", err, info)
		}
		wantCode(t, errorOf(s.Exec(ctx, Shell("true"))), fault.WrongState)
		wantCode(t, errorOf(s.Fork(ctx, ForkOptions{})), fault.WrongState)
	}

	command := get(parent.Spawn(ctx, Shell("sleep 1000")))(t)
	must(t, syscall.Kill(machine, syscall.SIGKILL))
	must(t, syscall.Kill(heldCopy, syscall.SIGKILL))
	wantFailed(parent, errorOf(command.Wait()), "was killed")
	bounded, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	wantFailed(panicker, errorOf(panicker.Exec(bounded, Shell("echo c >/proc/sysrq-trigger"))),
		"panicked: sysrq triggered crash")
	expect(t, bystander, "cat file; "+addToCounter(1), "synced\n2")
	must(t, m.records.SyncAll())
	if record := get(parseRecord(get(os.ReadFile(m.records.Path(inner(parent).id)))(t)))(t); record.State != Failed {
		t.Errorf("the record says %s", record.State)
	}

	must(t, panicker.Start(ctx))
	expect(t, panicker, "cat file", "synced")
	get(parent.Rewind(ctx, ""))(t)
	expect(t, parent, "cat file; "+addToCounter(0), "early\n1")
	everythingBack()
}
