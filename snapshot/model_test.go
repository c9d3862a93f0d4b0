package snapshot

import (
	"bytes"
	"flag"
	"io"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(victimVariable); dir != "" {
		saveUntilKilled(dir)
	}
	// These are defaults: the command line is parsed later.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "40")
	_ = flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

const modelSize = 90*pageSize + 123

var modelPages = noise(9, 200)

// drawImage changes parts of old, with few enough different pages that many recur.
func drawImage(t *rapid.T, old []byte) image {
	m := image{data: make([]byte, modelSize)}
	copy(m.data, old)
	for range rapid.IntRange(0, 5).Draw(t, "edits") {
		part := m.data[rapid.IntRange(0, 90).Draw(t, "page")*pageSize:]
		part = part[:min(len(part), rapid.IntRange(1, 60).Draw(t, "pages")*pageSize)]
		from := rapid.IntRange(0, 140).Draw(t, "from")
		switch rapid.IntRange(0, 3).Draw(t, "kind") {
		case 0:
			clear(part)
		case 1:
			copy(part, bytes.Repeat(pageAt(modelPages, from), 60))
		default:
			copy(part, modelPages[from*pageSize:])
		}
	}
	cuts := rapid.SliceOfN(rapid.Int64Range(0, modelSize), 0, 4).Draw(t, "cuts")
	slices.Sort(cuts)
	var at int64
	for _, cut := range append(cuts, modelSize) {
		if cut >= at {
			m.extents = append(m.extents, cow.Extent{Offset: at, Length: cut - at})
			at = min(modelSize, cut+rapid.Int64Range(0, 3*pageSize).Draw(t, "hole"))
			clear(m.data[cut:at])
		}
	}
	return m
}

type heldSnapshot struct {
	*Snapshot
	data []byte
}

type model struct {
	store  *Store
	stored map[string][]byte
	held   []heldSnapshot
}

func drawName(t *rapid.T) string {
	return rapid.SampledFrom([]string{"a", "b", "c", "d"}).Draw(t, "name")
}

func (m *model) drawStored(t *rapid.T) string {
	if len(m.stored) == 0 {
		t.Skip("the store is empty")
	}
	return rapid.SampledFrom(sortedNames(m.stored)).Draw(t, "stored")
}

func (m *model) create(t *rapid.T, name string, data []byte, err error) {
	if m.stored[name] != nil {
		wantCode(t, err, fault.Exists, name)
		return
	}
	must(t, err)
	m.stored[name] = data
}

func (m *model) Save(t *rapid.T) {
	name, img := drawName(t), drawImage(t, m.stored[drawName(t)])
	_, err := m.store.Save(ctx, named(name), holding(img))
	m.create(t, name, img.data, err)
}

func (m *model) Replace(t *rapid.T) {
	name, img := drawName(t), drawImage(t, m.stored[drawName(t)])
	_, err := m.store.Replace(ctx, named(name), holding(img))
	must(t, err)
	m.stored[name] = img.data
}

func (m *model) ExportAndImport(t *rapid.T) {
	from, to := m.drawStored(t), drawName(t)
	_, err := m.store.Import(ctx, named(to), bytes.NewReader(exported(t, m.store, from)), ImportOptions{})
	m.create(t, to, m.stored[from], err)
}

func (m *model) Remove(t *rapid.T) {
	name := m.drawStored(t)
	must(t, m.store.Remove(named(name)))
	delete(m.stored, name)
}

func (m *model) Collect(t *rapid.T) { must(t, m.store.Collect(ctx)) }

func (m *model) Hold(t *rapid.T) {
	name := m.drawStored(t)
	m.held = append(m.held, heldSnapshot{get(t, m.store, name), m.stored[name]})
}

func (m *model) Release(t *rapid.T) {
	for _, h := range m.held {
		must(t, h.Close())
	}
	m.held = nil
}

func (m *model) Reopen(t *rapid.T) {
	m.Release(t)
	must(t, m.store.Close())
	m.store = open(t, m.store.folder.dir)
	m.store.packPages = rapid.Uint32Range(20, 100).Draw(t, "pack pages")
}

func (m *model) LoadDifference(t *rapid.T) {
	from, to := m.drawStored(t), m.drawStored(t)
	base, n := get(t, m.store, from), get(t, m.store, to)
	defer base.Close()
	defer n.Close()
	wantLoad(t, n, base, m.stored[from], m.stored[to])
	if got := n.Similarity("ram", base); got < 0 || got > 1 || from == to && got != 1 ||
		got == 1 && !bytes.Equal(m.stored[from], m.stored[to]) {
		t.Fatalf("similarity is %v", got)
	}
}

func (m *model) ReadAt(t *rapid.T) {
	name := m.drawStored(t)
	n := get(t, m.store, name)
	defer n.Close()
	stream, err := n.Stream("ram")
	must(t, err)
	offset := rapid.IntRange(0, modelSize).Draw(t, "offset")
	buf := bytes.Repeat([]byte{1}, rapid.IntRange(0, modelSize).Draw(t, "length"))
	want := m.stored[name][offset:min(modelSize, offset+len(buf))]
	got, err := stream.ReadAt(buf, int64(offset))
	if !bytes.Equal(buf[:got], want) ||
		(err == io.EOF) != (got < len(buf)) { //nolint:errorlint // ReadAt returns it bare
		t.Fatalf("read %d bytes (%v), which are not the %d wanted", got, err, len(want))
	}
}

func (m *model) Check(t *rapid.T) {
	if list := m.store.List(Snapshots); len(list) != len(m.stored) {
		t.Fatalf("listed %v, want %v", list, sortedNames(m.stored))
	}
	for name, data := range m.stored {
		wantStored(t, m.store, name, data)
	}
	for _, h := range m.held {
		wantLoad(t, h.Snapshot, nil, nil, h.data)
	}
}

func TestStoreMatchesModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{store: open(t, tempDir(t)), stored: map[string][]byte{}}
		t.Repeat(rapid.StateMachineActions(m))
		m.Release(t)
		removeAll(t, m.store)
	})
}
