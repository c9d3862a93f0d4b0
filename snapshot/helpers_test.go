package snapshot

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// tester is what testing.T, testing.F and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

var ctx = context.Background()

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func wantCode(t tester, err error, code fault.Code, words string) {
	t.Helper()
	if fault.CodeOf(err) != code || !bytes.Contains([]byte(err.Error()), []byte(words)) {
		t.Fatalf("got %q (%v), want %q with %q", fault.CodeOf(err), err, code, words)
	}
}

func tempDir(t tester) string {
	dir, err := os.MkdirTemp("", "snapshot")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func open(t tester, dir string) *Store {
	t.Helper()
	s, err := Open(dir)
	must(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func named(name string) Key { return Key{Snapshots, name} }

// image is a stream whose reads fail outside its extents.
type image struct {
	data    []byte
	extents []cow.Extent
}

func dense(data []byte) image { return image{data, []cow.Extent{{Length: int64(len(data))}}} }

func (m image) Size() int64                    { return int64(len(m.data)) }
func (m image) Extents() ([]cow.Extent, error) { return m.extents, nil }
func (m image) ReadAt(buf []byte, offset int64) (int, error) {
	for _, e := range m.extents {
		if e.Offset <= offset && offset+int64(len(buf)) <= e.Offset+e.Length {
			return copy(buf, m.data[offset:]), nil
		}
	}
	return 0, fmt.Errorf("read of %d bytes at %d is outside the extents", len(buf), offset)
}

// noise is pages that do not compress.
func noise(seed byte, pages int) []byte {
	data := make([]byte, pages*pageSize)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// everyOther keeps the even pages of data and replaces the odd ones.
func everyOther(data []byte, seed byte) []byte {
	mixed := noise(seed, len(data)/pageSize)
	for i := 0; i < len(data)/pageSize; i += 2 {
		copy(pageAt(mixed, i), pageAt(data, i))
	}
	return mixed
}

func holding(ram cow.Sparse) Contents {
	return Contents{Blobs: map[string][]byte{"state": []byte("registers")}, Streams: map[string]cow.Sparse{"ram": ram}}
}

func save(t tester, s *Store, name string, data []byte) Info {
	t.Helper()
	info, err := s.Save(ctx, named(name), holding(dense(data)))
	must(t, err)
	return info
}

func get(t tester, s *Store, name string) *Snapshot {
	t.Helper()
	n, err := s.Get(named(name))
	must(t, err)
	t.Cleanup(func() { n.Close() })
	return n
}

// target records which pages are written.
type target struct {
	mu      sync.Mutex
	data    []byte
	written []int64
}

func (w *target) WriteAt(buf []byte, offset int64) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for page := offset / pageSize; page < pagesIn(offset+int64(len(buf))); page++ {
		w.written = append(w.written, page)
	}
	return copy(w.data[offset:offset+int64(len(buf))], buf), nil
}

// wantLoad checks that loading n over from gives want, and writes exactly the pages that differ.
func wantLoad(t tester, n, base *Snapshot, from, want []byte) {
	t.Helper()
	w := &target{data: make([]byte, len(want))}
	copy(w.data, from)
	var differing []int64
	for at := 0; at < len(want); at += pageSize {
		if end := min(at+pageSize, len(want)); !bytes.Equal(w.data[at:end], want[at:end]) {
			differing = append(differing, int64(at/pageSize))
		}
	}
	must(t, n.Load(ctx, "ram", w, base))
	if !bytes.Equal(w.data, want) {
		t.Fatalf("%v loads the wrong bytes", n.Info().Key)
	}
	if slices.Sort(w.written); !slices.Equal(w.written, differing) {
		t.Fatalf("wrote pages %v, want %v", w.written, differing)
	}
}

func wantStored(t tester, s *Store, name string, want []byte) {
	t.Helper()
	n := get(t, s, name)
	wantLoad(t, n, nil, nil, want)
	must(t, n.Close())
}

func exported(t tester, s *Store, name string) []byte {
	t.Helper()
	var out bytes.Buffer
	n := get(t, s, name)
	must(t, n.Export(ctx, &out))
	must(t, n.Close())
	return out.Bytes()
}

func usage(t tester, dir string) (files int, size int64) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, e := range entries {
		info, err := e.Info()
		must(t, err)
		size += info.Size()
	}
	return len(entries), size
}

func wantEmpty(t tester, s *Store) {
	t.Helper()
	if files, size := usage(t, s.folder.dir); files > 0 {
		t.Fatalf("%d files of %d bytes are left", files, size)
	}
}

func removeAll(t tester, s *Store) {
	t.Helper()
	for _, info := range s.List(Snapshots) {
		must(t, s.Remove(info.Key))
	}
	wantEmpty(t, s)
}
