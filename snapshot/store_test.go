package snapshot

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestScatteredChangeStoresAboutItsSize(t *testing.T) {
	const pages, changed = 16384, 2560
	dir := t.TempDir()
	s := open(t, dir)
	first := noise(1, pages)
	save(t, s, "first", first)
	must(t, s.Close())
	s = open(t, dir)
	second, changes := slices.Clone(first), noise(2, changed)
	for i, page := range rand.New(rand.NewPCG(1, 1)).Perm(pages)[:changed] {
		copy(pageAt(second, page), pageAt(changes, i))
	}
	_, before := usage(t, dir)
	syncs := 0
	s.folder.before = func(change string) error {
		syncs += strings.Count(change, "sync")
		return nil
	}
	info := save(t, s, "second", second)
	files, after := usage(t, dir)
	t.Logf("a change of %d bytes stored %d", len(changes), info.Stored)
	if info.Stored != after-before || info.Stored > int64(len(changes))*102/100 ||
		info.Size != int64(len(second)+len("registers")) {
		t.Errorf("%+v, and the folder grew by %d", info, after-before)
	}
	if files != 4 || syncs != 3 {
		t.Errorf(
			"%d files and %d syncs; want a pack and a manifest for each save, and a sync for each and the folder",
			files,
			syncs,
		)
	}
	a, b := get(t, s, "first"), get(t, s, "second")
	wantLoad(t, b, a, first, second)
	if got, want := b.Similarity("ram", a), float64(pages-changed)/pages; got != want {
		t.Errorf("similarity is %v, want %v", got, want)
	}
}

// counted is a stream of distinct pages that takes no memory.
type counted struct {
	size    int64
	extents []cow.Extent
	onRead  func(offset int64)
}

func (c counted) Size() int64                    { return c.size }
func (c counted) Extents() ([]cow.Extent, error) { return c.extents, nil }
func (c counted) ReadAt(buf []byte, offset int64) (int, error) {
	c.onRead(offset)
	for at := 0; at < len(buf); at += pageSize {
		le.PutUint64(buf[at:], uint64(offset)+uint64(at)+1)
	}
	return len(buf), nil
}

func TestLargeSparseStreamTakesLittleMemoryAndSpace(t *testing.T) {
	s := open(t, t.TempDir())
	extents := []cow.Extent{{Offset: 1 << 40, Length: 256 << 20}}
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	start, grew := heap(), int64(0)
	info, err := s.Save(ctx, named("big"), holding(counted{16 << 40, extents, func(offset int64) {
		if offset == 1<<40+255<<20 {
			grew = heap() - start
		}
	}}))
	must(t, err)
	if grew == 0 || grew > 32<<20 || info.Stored > 4<<20 {
		t.Errorf("the heap grew by %d, and the store by %d", grew, info.Stored)
	}
	stream, err := get(t, s, "big").Stream("ram")
	must(t, err)
	if got, _ := stream.Extents(); !slices.Equal(got, extents) {
		t.Errorf("extents are %v", got)
	}
	if info := save(t, s, "filled", bytes.Repeat([]byte{0xaa}, 32<<20)); info.Stored > 512 {
		t.Errorf("one repeated page stored %d bytes", info.Stored)
	}
}

func TestCollectFreesDeadPagesWithinChunks(t *testing.T) {
	s := open(t, t.TempDir())
	first := noise(1, 200)
	second := everyOther(first, 2)
	save(t, s, "first", first)
	save(t, s, "second", second)
	held := get(t, s, "first")
	must(t, s.Remove(named("first")))
	must(t, s.Collect(ctx))
	wantLoad(t, held, nil, nil, first)
	must(t, held.Close())
	wantCode(t, held.Load(ctx, "ram", &target{}, nil), fault.WrongState, "closed")
	must(t, s.Collect(ctx))
	if _, size := usage(t, s.folder.dir); size > int64(len(second))*102/100 {
		t.Errorf("%d bytes are left for %d of data", size, len(second))
	}
	wantStored(t, s, "second", second)
	save(t, s, "first", first)
	wantStored(t, s, "first", first)
	removeAll(t, s)
}

func TestSaveDuringCompactionKeepsThePagesItRevived(t *testing.T) {
	s := open(t, t.TempDir())
	first := noise(1, 64)
	save(t, s, "first", first)
	save(t, s, "second", everyOther(first, 2))
	must(t, s.Remove(named("first")))
	s.folder.before = func(string) error {
		s.folder.before = nil
		if info := save(t, s, "revived", first); info.Stored > pageSize {
			t.Errorf("stored %d bytes, so revived nothing", info.Stored)
		}
		return nil
	}
	must(t, s.Collect(ctx))
	wantStored(t, s, "revived", first)
}

func TestFullIndexStillSharesWithRecentPacks(t *testing.T) {
	s := open(t, t.TempDir())
	s.index.limit = 64
	for i := range byte(20) {
		save(t, s, fmt.Sprint(i), noise(i, 16))
		if info := save(t, s, fmt.Sprint(i, "-again"), noise(i, 16)); info.Stored > pageSize ||
			len(s.index.places) > 2*s.index.limit {
			t.Fatalf("stored %d bytes with %d pages indexed", info.Stored, len(s.index.places))
		}
	}
}

func TestNamesAndNamespaces(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	for _, name := range []string{"", "../x", "a/b", ".x", "-x", "a\n", "é", strings.Repeat("a", 101)} {
		_, err := s.Save(ctx, named(name), Contents{})
		wantCode(t, err, fault.Invalid, "bad name")
		_, err = s.Save(ctx, named("a"), Contents{Blobs: map[string][]byte{name: nil}})
		wantCode(t, err, fault.Invalid, "bad name")
		wantCode(t, s.Remove(named(name)), fault.Invalid, "bad name")
	}
	_, err := s.Save(ctx, Key{"..", "a"}, Contents{})
	wantCode(t, err, fault.Invalid, "namespace")
	keys := []Key{
		named("web"),
		named("Web"),
		named(strings.Repeat("W", 100)),
		named("a.manifest"),
		{Checkpoints, "web"},
	}
	var want []Info
	for _, key := range keys {
		info, err := s.Save(ctx, key, Contents{})
		must(t, err)
		want = append(want, info)
	}
	_, err = Open(dir)
	wantCode(t, err, fault.Unavailable, "in use")
	must(t, s.Close())
	s = open(t, dir)
	if got := append(s.List(Snapshots), s.List(Checkpoints)...); !slices.Equal(got, want) {
		t.Errorf("listed %v, want %v", got, want)
	}
	_, err = s.Get(Key{Templates, "web"})
	wantCode(t, err, fault.NotFound, `no template named "web"`)
}

func TestBadContentsAreRefused(t *testing.T) {
	s := open(t, t.TempDir())
	for _, extents := range [][]cow.Extent{
		{{Offset: -1, Length: 1}}, {{Length: pageSize + 1}}, {{Length: 9}, {Offset: 8, Length: 1}},
	} {
		_, err := s.Save(ctx, named("a"), holding(image{noise(1, 1), extents}))
		wantCode(t, err, fault.Invalid, "extent")
	}
	_, err := s.Save(ctx, named("a"), Contents{Blobs: map[string][]byte{"a": make([]byte, maxBlobBytes+1)}})
	wantCode(t, err, fault.Exhausted, "too large")
	wantEmpty(t, s)

	save(t, s, "small", noise(1, 1))
	save(t, s, "large", noise(1, 2))
	small, large := get(t, s, "small"), get(t, s, "large")
	wantCode(t, large.Load(ctx, "ram", &target{}, small), fault.Invalid, "in the base")
	wantCode(t, large.Load(ctx, "disk", &target{}, nil), fault.NotFound, "disk")
	if got := large.Similarity("ram", small); got != 0 {
		t.Errorf("streams of different sizes have similarity %v", got)
	}
}

func TestCancelStopsPromptlyAndLeavesNothing(t *testing.T) {
	s := open(t, t.TempDir())
	s.packPages = 100
	cancelled, cancel := context.WithCancel(ctx)
	defer cancel()
	_, err := s.Save(
		cancelled,
		named("a"),
		holding(counted{1 << 40, []cow.Extent{{Length: 1 << 40}}, func(offset int64) {
			if offset >= 2<<20 {
				cancel()
				_, err := s.Save(cancelled, named("queued"), Contents{})
				wantCode(t, err, fault.Canceled, "")
			}
		}}),
	)
	wantCode(t, err, fault.Canceled, "")
	wantEmpty(t, s)

	save(t, s, "a", noise(1, 4))
	n := get(t, s, "a")
	wantCode(t, n.Load(cancelled, "ram", &target{}, nil), fault.Canceled, "")
	wantCode(t, n.Export(cancelled, &bytes.Buffer{}), fault.Canceled, "")
	_, err = s.Import(cancelled, named("b"), bytes.NewReader(exported(t, s, "a")), ImportOptions{})
	wantCode(t, err, fault.Canceled, "")
}

func TestConcurrentSavesReadsRemovesAndCollection(t *testing.T) {
	s := open(t, t.TempDir())
	common := noise(0, 48)
	var group errgroup.Group
	for worker := range byte(5) {
		group.Go(func() error {
			key := named(fmt.Sprint(worker % 3))
			for round := range byte(30) {
				if err := churn(s, key, everyOther(common, (worker+round)%4), round); err != nil {
					return err
				}
			}
			return nil
		})
	}
	must(t, group.Wait())
	removeAll(t, s)
}

// churn shares its key with others, so it checks whatever it reads against the blob beside it.
func churn(s *Store, key Key, data []byte, round byte) error {
	contents := Contents{Blobs: map[string][]byte{"copy": data}, Streams: map[string]cow.Sparse{"ram": dense(data)}}
	if _, err := s.Replace(ctx, key, contents); err != nil {
		return err
	}
	n, err := s.Get(key)
	if fault.CodeOf(err) == fault.NotFound {
		return nil
	} else if err != nil {
		return err
	}
	defer n.Close()
	if round%2 == 0 {
		if err := s.Remove(key); err != nil && fault.CodeOf(err) != fault.NotFound {
			return err
		}
	}
	if err := s.Collect(ctx); err != nil {
		return err
	}
	w := &target{data: make([]byte, len(data))}
	if err := n.Load(ctx, "ram", w, nil); err != nil {
		return err
	}
	if !bytes.Equal(w.data, n.Blob("copy")) {
		return fmt.Errorf("%v loads the wrong bytes", key)
	}
	return nil
}

func onlyFile(t tester, dir, suffix string) (path string, data []byte) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(dir, "*"+suffix))
	if len(paths) != 1 {
		t.Fatalf("found %v", paths)
	}
	data, err := os.ReadFile(paths[0])
	must(t, err)
	return paths[0], data
}

func TestDamageIsNamedAndNeverLoaded(t *testing.T) {
	flip := func(at int) func([]byte) []byte {
		return func(b []byte) []byte { b[(at+len(b))%len(b)] ^= 2; return b }
	}
	halve := func(b []byte) []byte { return b[:len(b)/2] }
	for name, c := range map[string]struct {
		suffix string
		damage func([]byte) []byte
		code   fault.Code
		words  string
	}{
		"chunk":          {packSuffix, flip(5000), fault.Corrupt, "corrupt"},
		"table":          {packSuffix, flip(-40), fault.Corrupt, "table"},
		"short pack":     {packSuffix, halve, fault.Corrupt, "truncated"},
		"missing pack":   {packSuffix, nil, fault.Corrupt, "missing"},
		"newer pack":     {packSuffix, flip(8), fault.Incompatible, "version 3 is newer"},
		"manifest":       {manifestSuffix, flip(30), fault.Corrupt, "checksum"},
		"short manifest": {manifestSuffix, halve, fault.Corrupt, "truncated"},
		"newer manifest": {manifestSuffix, flip(8), fault.Incompatible, "version 3 is newer"},
	} {
		t.Run(name, func(t *testing.T) {
			dir, data := t.TempDir(), noise(1, 20)
			s := open(t, dir)
			save(t, s, "a", data)
			must(t, s.Close())
			if path, b := onlyFile(t, dir, c.suffix); c.damage == nil {
				must(t, os.Remove(path))
			} else {
				must(t, os.WriteFile(path, c.damage(b), 0o600))
			}
			s = open(t, dir)
			if c.code == fault.Incompatible {
				onlyFile(t, dir, packSuffix) // a newer kosa8 will want it
			}
			n, err := s.Get(named("a"))
			if err == nil {
				err = n.Load(ctx, "ram", &target{data: make([]byte, len(data))}, nil)
				must(t, n.Close())
			}
			wantCode(t, err, c.code, c.words)
			save(t, s, "again", data)
			wantStored(t, s, "again", data)
			removeAll(t, s)
		})
	}
}
