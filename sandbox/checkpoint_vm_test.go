//go:build vm

package sandbox

import (
	"bytes"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
)

func TestVMCheckpointAndRewind(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{Ports: []Port{{Guest: 8080}}})
	port := s.Info().Ports[0].Host
	wantCode(t, errorOf(s.Rewind(ctx, "")), fault.NotFound)
	startCounter(t, s)
	serve(t, s, "first")
	first := get(s.Checkpoint(ctx, CheckpointOptions{Label: "first", Wait: true}))(t)
	if !first.Durable {
		t.Errorf("got %+v", first)
	}
	expect(t, s, "echo -n second >index.html; count 1", "1")
	second := get(s.Checkpoint(ctx, CheckpointOptions{}))(t)

	for range 2 {
		sh(t, s, "echo -n later >index.html; count 5")
		get(s.Rewind(ctx, "first"))(t)
		expect(t, s, "count 0", "0")
		wantPage(t, port, "first")
	}
	if got := get(s.Rewind(ctx, ""))(t); got.ID != second.ID {
		t.Errorf("the latest is %+v", got)
	}
	expect(t, s, "count 0", "1")

	// From disk, into a sandbox that has no machine.
	settle(t, m)
	inner(s).checkpoints.Evict(history.AllDurable)
	must(t, s.Stop(ctx))
	get(s.Rewind(ctx, second.ID))(t)
	expect(t, s, "count 0", "1")
	wantPage(t, port, "second")
	removeAll(m)
	wantNothing(t, m)
}

func TestVMSnapshotTravelsAndSandboxesOutliveTheManager(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	original := create(t, "web", Config{Env: []string{"A=1"}, HostPorts: []int{1}})
	startCounter(t, original)
	expect(t, original, "echo kept >file; count 7", "7")
	get(original.Snapshot(ctx, "warm"))(t)
	wantCode(t, errorOf(original.Snapshot(ctx, "warm")), fault.Exists)
	var export bytes.Buffer
	must(t, m.ExportSnapshot(ctx, "warm", &export))
	must(t, m.RemoveSnapshot("warm"))
	must(t, original.Remove(ctx))

	home := t.TempDir() // it has no image and no template
	other := openManager(t, home)
	get(other.ImportSnapshot(ctx, &export, "arrived"))(t)
	if list := get(other.Snapshots())(t); len(list) != 1 || list[0].Name != "arrived" || list[0].Image != builtinRef {
		t.Errorf("got %+v", list)
	}
	parent := get(other.Restore(ctx, "arrived", "parent", RestoreOptions{HostPorts: []int{2}}))(t)
	must(t, other.RemoveSnapshot("arrived"))
	expect(t, parent, "cat file; echo $A; count 1", "kept\n1\n8")
	if ports := get(parent.Inspect(ctx))(t).HostPorts; len(ports) != 1 || ports[0] != 2 {
		t.Errorf("a foreign snapshot may reach the host ports %v", ports)
	}
	child := fork(t, parent, 1)[0]
	expect(t, child, "echo own >file; count 1", "9")
	must(t, child.Pause(ctx))
	must(t, other.Close())
	wantCode(t, errorOf(parent.Exec(ctx, Shell("true"))), fault.Unavailable)

	other = openManager(t, home)
	parent, child = get(other.Get("parent"))(t), get(other.Get(child.Name()))(t)
	expect(t, parent, "cat file; count 0", "kept\n8")
	if d := get(child.Inspect(ctx))(t); d.State != Paused || d.Usage.Shared < d.Usage.Private {
		t.Errorf("the child is %s (%s), with %+v", d.State, d.Reason, d.Usage)
	}
	must(t, child.Resume(ctx))
	expect(t, child, "cat file; count 0", "own\n9")
	removeAll(other)
	wantNothing(t, other)
}
