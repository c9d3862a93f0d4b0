package sandbox

import (
	"bytes"
	"encoding/json"
	"maps"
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
	blobs := map[string][]byte{sandboxBlob: about, guestBlob: machine}
	return parseSnapshot(func(name string) []byte { return blobs[name] }, sizes)
}

func TestParseSnapshot(t *testing.T) {
	about, machine, sizes := sampleSnapshot(t)
	get(parseBlobs(about, machine, sizes))(t)
	wantCode(t, errorOf(parseBlobs([]byte(`{"version": 2}`), machine, sizes)), fault.Incompatible)
	wantCode(t, errorOf(parseBlobs(about, nil, sizes)), fault.Corrupt)
	wantCode(t, errorOf(parseBlobs(about, bytes.Replace(machine, []byte("sha256:0"), []byte("sha256:1"), 1), sizes)),
		fault.Corrupt)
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
