package sandbox

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func TestSurplusKeepsTheLatestAndWhatIsSafe(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []*checkpoint
		for _, durable := range rapid.SliceOfN(rapid.Bool(), 0, 40).Draw(t, "durable") {
			all = append(all, &checkpoint{durable: durable})
		}
		durable := func(list []*checkpoint) []*checkpoint {
			return slices.DeleteFunc(slices.Clone(list), func(c *checkpoint) bool { return !c.durable })
		}
		keep, drop := surplus(all)
		if !slices.Equal(latest(keep), latest(all)) || !slices.Equal(durable(keep), latest(durable(all))) ||
			len(keep)+len(drop) != len(all) || len(keep)-len(durable(keep)) > keptCheckpoints {
			t.Fatalf("kept %d and dropped %d", len(keep), len(drop))
		}
	})
}

func TestImageTable(t *testing.T) {
	file := testimage.Convert(t, testimage.Build(t, "", image.Config{}, []testimage.File{}))
	content := make([]byte, file.Size)
	get(file.ReadAt(content, 0))(t)
	gap := make([]byte, 512)
	for slot, want := range [][]byte{slices.Concat(gap, content, gap), slices.Concat(gap, content, gap), make([]byte, file.Size)} {
		got := bytes.Repeat([]byte{0xff}, len(want))
		if n := get(imageTable{file, file}.ReadAt(got, guest.ImageOffset(slot)-512))(t); n != len(want) || !bytes.Equal(got, want) {
			t.Errorf("slot %d reads wrongly", slot)
		}
	}
}

func sampleSnapshot(t testing.TB) (about, machine []byte, sizes map[string]int64) {
	r := sampleRecord("a")
	about = get(json.Marshal(snapshotRecord{Version: 1, spec: r.spec, Images: []image.Image{{Digest: r.Slots[0], Size: 4096}}}))(t)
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
	wantCode(t, errorOf(parseBlobs(about, bytes.Replace(machine, []byte("sha256:0"), []byte("sha256:1"), 1), sizes)), fault.Corrupt)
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
