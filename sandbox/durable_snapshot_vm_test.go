//go:build vm && linux

package sandbox

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

func wantRefusal(t *testing.T, err error, code fault.Code, cause string) {
	t.Helper()
	if ErrorCode(err) != string(code) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, with code %q; want code %q and the words %q", err, ErrorCode(err), code, cause)
	}
}

// holes is a stream of zeros.
type holes int64

func (h holes) Size() int64                         { return int64(h) }
func (holes) Extents() ([]cow.Extent, error)        { return nil, nil }
func (holes) ReadAt(p []byte, _ int64) (int, error) { clear(p); return len(p), nil }

// storeAltered stores a snapshot's description as "altered", with a change to its machine's state.
func storeAltered(t *testing.T, m *Manager, name string, alter func(state map[string]json.RawMessage)) {
	t.Helper()
	from := get(m.openSnapshot(name))(t)
	defer from.Close()
	var state map[string]json.RawMessage
	must(t, json.Unmarshal(from.Blob(stateBlob), &state))
	alter(state)
	contents := snapshot.Contents{
		Blobs: map[string][]byte{
			stateBlob:   get(json.Marshal(state))(t),
			guestBlob:   from.Blob(guestBlob),
			sandboxBlob: from.Blob(sandboxBlob),
		},
		Streams: map[string]cow.Sparse{},
	}
	for _, stream := range from.Streams() {
		contents.Streams[stream] = holes(get(from.Stream(stream))(t).Size())
	}
	get(m.chunks.Replace(t.Context(), get(snapshotKey("altered"))(t), contents))(t)
}

// needEveryFeature sets all of ECX in CPUID leaf 1, in the table at the start of an x86 machine's CPU state.
func needEveryFeature(t *testing.T, state map[string]json.RawMessage) {
	const tableAt, entrySize, ecxAt = 12, 40, 20
	var cpu []byte
	must(t, json.Unmarshal(state["cpu"], &cpu))
	entry := cpu[tableAt:]
	for binary.LittleEndian.Uint32(entry) != 1 {
		entry = entry[entrySize:]
	}
	binary.LittleEndian.PutUint32(entry[ecxAt:], 1<<32-1)
	state["cpu"] = get(json.Marshal(cpu))(t)
}

func packs(t *testing.T, m *Manager) []string {
	return get(filepath.Glob(m.path(chunksDir, "*.pack")))(t)
}

// damage inverts some bytes in the middle of a file.
func damage(t *testing.T, path string) {
	t.Helper()
	data := get(os.ReadFile(path))(t)
	for i := range 64 {
		data[len(data)/2+i] ^= 0xff
	}
	must(t, os.WriteFile(path, data, 0o600))
}

func TestVMSnapshotsShareAndBadOnesChangeNothing(t *testing.T) {
	const change = 10 << 20
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{})
	t.Cleanup(func() {
		for _, stored := range m.chunks.List(snapshot.Snapshots) {
			must(t, m.RemoveSnapshot(stored.Name))
		}
	})
	startCounter(t, s)
	get(s.Snapshot(ctx, "first"))(t)
	const digest = "dd if=noise bs=1M skip=9 iflag=direct status=none | md5sum; "
	want := sh(t, s, "dd if=/dev/urandom of=noise bs=1M count=10 conv=fsync status=none; "+digest+addToCounter(1))
	settle(t, m)
	before := packs(t, m)
	second := get(s.Snapshot(ctx, "second"))(t)
	if t.Logf(
		"the second snapshot stored %d of its %d bytes",
		second.Stored,
		second.Size,
	); second.Stored < change ||
		second.Stored > change*13/10 {
		t.Errorf("a change of %d bytes stored %d", change, second.Stored)
	}
	added := slices.DeleteFunc(packs(t, m), func(pack string) bool { return slices.Contains(before, pack) })
	must(t, m.RemoveSnapshot("first"))
	restored := get(m.Restore(ctx, "second", "restored", RestoreOptions{}))(t)
	expect(t, restored, digest+addToCounter(0)+"cat /run/kosa8/identity", want+"\nname=restored\ngeneration=1")
	must(t, restored.Remove(ctx))

	unchanged := wantNoGrowth(t, m, nil)
	exported, export := io.Pipe()
	go func() { export.CloseWithError(m.ExportSnapshot(ctx, "second", export)) }()
	start := get(io.ReadAll(io.LimitReader(exported, 1<<20)))(t)
	must(t, exported.Close())
	imported := func(data []byte) error { return errorOf(m.ImportSnapshot(ctx, bytes.NewReader(data), "bad")) }
	changed := func(at int) []byte { data := slices.Clone(start); data[at] += 2; return data }
	wantRefusal(t, imported(start), fault.Corrupt, "truncated")
	wantRefusal(t, imported(changed(100)), fault.Corrupt, "checksum")
	wantRefusal(t, imported(changed(len("kosa8exp"))), fault.Incompatible, "upgrade")

	alterations := map[string]func(map[string]json.RawMessage){
		"upgrade kosa8":      func(state map[string]json.RawMessage) { state["version"] = []byte("1000") },
		`on a "riscv64" CPU`: func(state map[string]json.RawMessage) { state["arch"] = []byte(`"riscv64"`) },
	}
	if runtime.GOARCH == "amd64" {
		alterations["CPU features that this host lacks"] = func(state map[string]json.RawMessage) {
			needEveryFeature(t, state)
		}
	}
	for cause, alter := range alterations {
		storeAltered(t, m, "second", alter)
		var file bytes.Buffer
		must(t, m.ExportSnapshot(ctx, "altered", &file))
		wantRefusal(t, imported(file.Bytes()), fault.Incompatible, cause)
		wantRefusal(t, errorOf(m.Restore(ctx, "altered", "bad", RestoreOptions{})), fault.Incompatible, cause)
	}
	must(t, m.RemoveSnapshot("altered"))
	unchanged()

	// A checkpoint shares the pages that rot.
	get(s.Checkpoint(ctx, CheckpointOptions{Wait: true}))(t)
	inner(s).checkpoints.Evict(history.All)
	expect(t, s, addToCounter(1), "2")
	damage(t, added[0])
	wantCode(t, errorOf(m.Restore(ctx, "second", "bad", RestoreOptions{})), fault.Corrupt)
	wantCode(t, errorOf(s.Rewind(ctx, "")), fault.Corrupt)
	expect(t, s, addToCounter(0), "2")
	if list := get(m.Snapshots())(t); len(list) != 1 || list[0].Name != "second" {
		t.Errorf("the snapshots are %+v", list)
	}
	wantNames(t, m, "web")
	must(t, m.RemoveSnapshot("second"))
	removeAll(m)
	wantNothing(t, m)
}
