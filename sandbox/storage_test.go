package sandbox

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func sampleSnapshot(t testing.TB) (about, machine []byte, sizes map[string]int64) {
	r := sampleRecord("a")
	about = get(
		json.Marshal(snapshotRecord{Version: 1, spec: r.spec, Images: []image.Image{{Digest: r.Slots[0], Size: 4096}}}),
	)(
		t,
	)
	machine = get(json.Marshal(guestRecord{Version: 1, Slots: r.Slots}))(t)
	return about, machine, map[string]int64{memoryStream: r.Memory, diskStream: r.DiskSize, imageStream(0): 4096}
}

func parseBlobs(about, machine []byte, sizes map[string]int64) (snapshotRecord, error) {
	return parseWithState(about, machine, sampleState(), sizes)
}

func sampleState() string {
	r := sampleRecord("a")
	return fmt.Sprintf(`{"shape": {"cpus": %d, "memory": %d, "network": true, `+
		`"disks": [{"size": %d}, {"size": %[3]d, "protected": true}]}}`, r.CPUs, r.Memory, capacity)
}

func parseWithState(about, machine []byte, state string, sizes map[string]int64) (snapshotRecord, error) {
	blobs := map[string][]byte{sandboxBlob: about, guestBlob: machine, stateBlob: []byte(state)}
	return parseSnapshot(func(name string) []byte { return blobs[name] }, sizes)
}

func TestParseSnapshot(t *testing.T) {
	about, machine, sizes := sampleSnapshot(t)
	get(parseBlobs(about, machine, sizes))(t)
	wantCode(t, errorOf(parseBlobs([]byte(`{"version": 2}`), machine, sizes)), fault.Incompatible)
	wantCode(t, errorOf(parseBlobs(about, nil, sizes)), fault.Corrupt)
	wantCode(t, errorOf(parseBlobs(about, bytes.Replace(machine, []byte("sha256:0"), []byte("sha256:1"), 1), sizes)),
		fault.Corrupt)
	for said, has := range map[string]string{
		`"cpus": `: `"cpus": 3`, `"memory": `: `"memory": 9`, `"protected": true`: `"protected": false`,
		`"network": true`: `"network": false`, `"disks": [`: `"disks": [{}, `,
	} {
		wantCode(t, errorOf(parseWithState(about, machine, strings.Replace(sampleState(), said, has, 1), sizes)),
			fault.Corrupt)
	}
	for _, stream := range []string{memoryStream, diskStream, imageStream(0), "extra"} {
		wrong := maps.Clone(sizes)
		wrong[stream] += 4096
		wantCode(t, errorOf(parseBlobs(about, machine, wrong)), fault.Corrupt)
	}
}

func FuzzParseSnapshot(f *testing.F) {
	about, machine, sizes := sampleSnapshot(f)
	f.Add(about, machine)
	f.Fuzz(func(t *testing.T, about, machine []byte) {
		if r, err := parseBlobs(about, machine, sizes); err == nil {
			if _, err := r.Rules.PublicOnly().Compile(); err != nil || len(r.Images) != 1 {
				t.Fatalf("accepted %+v: %v", r, err)
			}
		}
	})
}
