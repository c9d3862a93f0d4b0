package filemem

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"syscall"
	"testing"
)

// tester is what *testing.T and *rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(string, ...any)
	Cleanup(func())
}

func check(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func atEachPageSize(t *testing.T, test func(t *testing.T, page int64)) {
	for name, page := range map[string]int64{"4KiB": 4 << 10, "16KiB": 16 << 10} {
		if usual := PageSize; page >= usual {
			PageSize = page
			t.Run(name, func(t *testing.T) { test(t, page) })
			PageSize = usual
		}
	}
}

func newMemory(t tester, size int64, dir string) *Memory {
	t.Helper()
	m, err := New(size, dir, nil)
	check(t, err)
	t.Cleanup(m.Close)
	m.dir.inRAM = false
	return m
}

func fork(t tester, m *Memory) *Memory {
	t.Helper()
	child, err := m.Fork()
	check(t, err)
	t.Cleanup(child.Close)
	return child
}

func write(t tester, m *Memory, offset int64, data []byte) {
	t.Helper()
	check(t, m.Scatter(data, []Extent{{Offset: offset, Length: int64(len(data))}}))
}

func expect(t tester, m *Memory, offset int64, want []byte) {
	t.Helper()
	got := bytes.Repeat([]byte{0xee}, len(want))
	check(t, m.Gather(got, []Extent{{Offset: offset, Length: int64(len(got))}}))
	if bytes.Equal(got, want) {
		return
	}
	for i := range got {
		if got[i] != want[i] {
			t.Fatalf("the byte at %#x is %d, want %d", offset+int64(i), got[i], want[i])
		}
	}
}

// guest writes to a view behind its back, as a vCPU does. If it is attached it stands for a
// hypervisor that protects pages.
type guest struct {
	view     *View
	attached bool
	mapped   []Extent
	writable map[int64]bool
}

func newGuest(t tester, m *Memory, attach bool) *guest {
	t.Helper()
	view, err := m.View()
	check(t, err)
	g := &guest{view: view, attached: attach || !hostTracksPages}
	if g.attached {
		check(t, view.Attach(g))
	}
	return g
}

func (g *guest) Map(pieces []Extent) error {
	var end int64
	for _, p := range pieces {
		if p.Offset != end || p.Length <= 0 || p.Length%g.view.PageSize() != 0 {
			return errors.New("the pieces are not whole pages in order")
		}
		end += p.Length
	}
	if g.mapped != nil || end != int64(len(g.view.Bytes())) || len(pieces) > maxRuns {
		return errors.New("the memory is mapped twice, in part, or in too many pieces")
	}
	g.mapped, g.writable = slices.Clone(pieces), map[int64]bool{}
	return nil
}

func (g *guest) Unmap(changing []Extent) error {
	if g.mapped == nil {
		return errors.New("the memory is not mapped")
	}
	for page := range g.writable {
		if at := page * g.view.PageSize(); !slices.ContainsFunc(changing, func(e Extent) bool {
			return at >= e.Offset && at < e.Offset+e.Length
		}) {
			return errors.New("a page stays writable")
		}
	}
	g.mapped = nil
	return nil
}

func (g *guest) write(offset int64, data []byte) {
	size := g.view.PageSize()
	for page := offset / size; g.attached && page*size < offset+int64(len(data)); page++ {
		if !g.writable[page] {
			g.view.MarkDirty(page * size)
			g.writable[page] = true
		}
	}
	copy(g.view.Bytes()[offset:], data)
}

// cloneByCopying stands for a file system that can clone.
func cloneByCopying(dir string, from *os.File) (*os.File, error) {
	file, err := createNameless(dir)
	if err == nil {
		_, err = io.Copy(file, io.NewSectionReader(from, 0, 1<<40))
	}
	return file, err
}

// diskUse is what the file system says that the memories' files take up.
func diskUse(t tester, memories ...*Memory) (size int64, files int) {
	t.Helper()
	seen := map[*layer]bool{}
	for _, m := range memories {
		for _, l := range m.base.layers {
			if !seen[l] {
				var stat syscall.Stat_t
				check(t, syscall.Fstat(int(l.file.Fd()), &stat))
				seen[l], size = true, size+stat.Blocks*512
			}
		}
	}
	return size, len(seen)
}

func openFiles(t tester) int {
	t.Helper()
	dir, err := os.Open("/dev/fd")
	check(t, err)
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	check(t, err)
	return len(names)
}
