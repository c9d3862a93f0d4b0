//go:build vm && linux

package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The test runs itself again in a user namespace, where it may mount a file system and change its size.
func TestVMLongFullDiskHarmsNothing(t *testing.T) {
	const homeVariable, storeVariable = "KOSA8_TEST_FULL_HOME", "KOSA8_TEST_STORE"
	ctx, home := t.Context(), os.Getenv(homeVariable)
	if home == "" {
		child := again(t, homeVariable+"="+t.TempDir(), storeVariable+"="+storeWithTemplate(t))
		child.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, strings.ReplaceAll(string(output), "\n", "\n| "))
		}
		return
	}
	must(t, syscall.Mount("tmpfs", home, "tmpfs", 0, "size=1g"))
	copyTree(t, os.Getenv(storeVariable), filepath.Join(home, chunksDir))
	m := openManager(t, home)
	leave := func(room int64) {
		t.Helper()
		var stat syscall.Statfs_t
		must(t, syscall.Statfs(home, &stat))
		size := int64(stat.Blocks-stat.Bfree)*stat.Bsize + room
		must(t, syscall.Mount("", home, "", syscall.MS_REMOUNT, fmt.Sprint("size=", size)))
	}
	fill := func(room int64) {
		t.Helper()
		settle(t, m)
		must(t, m.chunks.Collect(ctx))
		leave(room)
	}
	full := func(what string, err error) {
		t.Helper()
		if fault.CodeOf(err) != fault.Exhausted || !strings.Contains(err.Error(), "no space") {
			t.Errorf("%s on a full disk gave %v, with code %q", what, err, ErrorCode(err))
		}
	}

	s := get(m.Create(ctx, "web", testConfig(Config{})))(t)
	startCounter(t, s)
	expect(t, s, "echo early >file; "+addToCounter(1), "1")
	safe := get(s.Checkpoint(ctx, CheckpointOptions{Wait: true}))(t)
	// A space opens the descriptor for its replies when it is first used, which must be before the count.
	get(s.Rewind(ctx, ""))(t)
	expect(t, s, "echo synced >file; sync; head -c 1000000 /dev/urandom >/dev/shm/noise; "+addToCounter(1), "2")

	// Each attempt freezes the disk's top layer, so a write in between would begin another, with no room to merge it.
	// A guest with nothing left to write back makes none.
	sh(t, s, "sync")
	allowed := holdings{}
	if inFileMemory() {
		// Only memory may grow: each of the four attempts that copy the machine can leave it on a new layer.
		allowed = afterForks(4, 0)
		allowed["open disk layers"], allowed["disk files"] = 0, 0
	}
	unchanged := wantNoGrowth(t, m, allowed)
	fill(0)
	full("fork", errorOf(s.Fork(ctx, ForkOptions{Count: 2})))
	full("create", errorOf(m.Create(ctx, "other", testConfig(Config{}))))
	full("rewind", errorOf(s.Rewind(ctx, "")))
	full("checkpoint", errorOf(s.Checkpoint(ctx, CheckpointOptions{})))
	full("rename", s.Rename(ctx, "other"))
	fill(256 << 10) // enough to begin
	full("saving a checkpoint", errorOf(s.Checkpoint(ctx, CheckpointOptions{Wait: true})))
	full("snapshot", errorOf(s.Snapshot(ctx, "big")))
	unchanged()

	// A guest that writes while the disk is full for a moment only has to wait.
	fill(0)
	awaitWrite := background(t, s, "echo more >other; : >/dev/shm/writing; sync other", nil, nil)
	eventually(t, "the guest writes", func() bool { return errorOf(s.Stat(ctx, "/dev/shm/writing")) == nil })
	time.Sleep(300 * time.Millisecond)
	leave(1 << 30)
	awaitWrite()
	wantNames(t, m, "web")
	if list := get(s.Checkpoints())(t); len(list) != 1 || list[0].ID != safe.ID || len(get(m.Snapshots())(t)) > 0 {
		t.Errorf("the checkpoints are %+v", list)
	}
	expect(t, s, "cat file; sync; "+addToCounter(0), "synced\n2")

	// A branch that fills the disk leaves room for records, and its outcome names the cause.
	fill(recordsRoom + 8<<20)
	result, outcomes := runExplore(t, s,
		commands("dd if=/dev/zero of=big bs=1M count=16 conv=fsync; true", "sleep 1"), ExploreOptions{KeepAll: true})
	wantCause(t, result, outcomes[0], "host_disk_full", "no space")
	if exit, _ := try(
		t,
		outcomes[0].Sandbox,
		"false",
	); !strings.Contains(exit.Warning, "disk was full") ||
		outcomes[0].OK {
		t.Errorf("got %+v after %+v", exit, outcomes[0])
	}
	must(t, errors.Join(s.SetTTL(ctx, time.Hour), m.records.Sync(inner(s).id)))
	must(t, errors.Join(outcomes[0].Sandbox.Remove(ctx), outcomes[1].Sandbox.Remove(ctx)))
	leave(1 << 30)
	sh(t, s, "sync")

	// Nothing can be saved, yet the home must open again, so that room can be made.
	fill(0)
	full("close", m.Close())
	leave(0)
	m = openManager(t, home)
	leave(1 << 30)
	if s = get(m.Get("web"))(t); s.Info().State != Stopped {
		t.Errorf("got %+v", s.Info())
	}
	must(t, s.Start(ctx))
	expect(t, s, "cat file other; echo again >file; sync file", "synced\nmore")
	get(s.Rewind(ctx, safe.ID))(t)
	expect(t, s, "cat file; "+addToCounter(0), "early\n1")
	leave(0)
	must(t, s.Remove(ctx))
	wantNothing(t, m)
}
